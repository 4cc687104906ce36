//! Any product, described as groups of matrix products.

use poptorch_primitive::{Conv, Product, Window};
use poptorch_program::ipu::cost::ProductTypes;
use poptorch_tensor::Shape;

/// The tensors of a product are numbered left factor, right factor, result.
pub(super) const RESULT: usize = 2;

/// What cutting a dimension does to the three tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    /// All are cut.
    Group,
    /// The right factor is shared.
    Row,
    /// The left factor is shared.
    Column,
    /// The result comes in partial sums.
    Depth,
}

impl Role {
    pub(super) const ALL: [Self; 4] = [Self::Group, Self::Row, Self::Column, Self::Depth];

    /// The role whose parts all use the same block of `tensor`.
    pub(super) fn sharing(tensor: usize) -> Self {
        [Self::Column, Self::Row, Self::Depth][tensor]
    }
}

/// Something that a plan may cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Dimension {
    pub(super) role: Role,
    pub(super) size: usize,
}

/// How an axis of a tensor is cut when the dimensions are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Follow {
    /// Never: a filter's taps, or an axis along which the tensor is broadcast.
    Nothing,
    /// As this dimension is.
    Plain(usize),
    /// As a convolution's groups are, and within each as this dimension is.
    Channels(usize),
    /// As the windows over it are.
    Under(usize, Window),
    /// As the positions under its windows are.
    Over(usize, Window),
}

impl Follow {
    pub(super) fn dimension(self) -> Option<usize> {
        match self {
            Self::Nothing => None,
            Self::Plain(at) | Self::Channels(at) | Self::Under(at, _) | Self::Over(at, _) => Some(at),
        }
    }
}

/// Everything about a product on which its plan depends.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub(super) product: Product,
    pub(super) types: ProductTypes,
    pub(super) shapes: [Shape; 3],
    pub(super) dimensions: Vec<Dimension>,
    pub(super) axes: [Vec<Follow>; 3],
}

impl Problem {
    /// A convolution's dimensions are its groups, the batch, the channels of its input and output, and the positions.
    pub(super) const GROUPS: usize = 0;
    const BATCH: usize = 1;
    const INPUTS: usize = 2;
    const OUTPUTS: usize = 3;
    const POSITIONS: usize = 4;

    /// `is_broadcast` says whether a factor is the same all along an axis. `None` for an unknown kind of product.
    pub(super) fn new(
        product: &Product,
        shapes: [Shape; 3],
        types: ProductTypes,
        is_broadcast: impl Fn(usize, usize) -> bool,
    ) -> Option<Self> {
        use Role::{Column, Depth, Row};
        let [left, right, result] = &shapes;
        let (dimensions, axes) = match product {
            Product::Matmul => matmul(left, result, is_broadcast),
            Product::Conv(conv) => {
                let (dimensions, [input, filters, output]) =
                    conv_parts(conv, left, result, result, [Row, Depth, Column]);
                (dimensions, [slid(input, conv, Follow::Under), filters, output])
            }
            Product::ConvInputGrad(conv, _) => {
                let (dimensions, [input, filters, output]) =
                    conv_parts(conv, result, left, result, [Row, Column, Depth]);
                (dimensions, [slid(output, conv, Follow::Over), filters, input])
            }
            Product::ConvFilterGrad(conv) => {
                let (dimensions, [input, filters, output]) = conv_parts(conv, left, right, right, [Depth, Row, Column]);
                (dimensions, [slid(input, conv, Follow::Under), output, filters])
            }
            _ => return None,
        };
        Some(Self { product: product.clone(), types, shapes, dimensions, axes })
    }

    /// The numbers of the dimensions that have `role`, outermost first.
    pub(super) fn with_role(&self, role: Role) -> impl DoubleEndedIterator<Item = usize> + Clone {
        (0..self.dimensions.len()).filter(move |&at| self.dimensions[at].role == role)
    }

    pub(super) fn size(&self, role: Role) -> usize {
        self.with_role(role).map(|at| self.dimensions[at].size).fold(1, usize::saturating_mul)
    }

    pub(super) fn conv(&self) -> Option<&Conv> {
        match &self.product {
            Product::Conv(conv) | Product::ConvInputGrad(conv, _) | Product::ConvFilterGrad(conv) => Some(conv),
            _ => None,
        }
    }

    /// The elements of `tensor` for each position of the dimensions: a filter's taps.
    pub(super) fn taps(&self, tensor: usize) -> usize {
        let conv = self.conv().filter(|_| self.axes[tensor].contains(&Follow::Nothing));
        conv.map_or(1, |conv| conv.windows.iter().map(|window| window.size).product())
    }

    /// Whether a dimension counts channels within each of several groups. Those of two groups make no box.
    pub(super) fn is_within_groups(&self, dimension: usize) -> bool {
        self.conv().is_some_and(|conv| conv.groups > 1) && [Self::INPUTS, Self::OUTPUTS].contains(&dimension)
    }

    /// The summed dimension that the primitive's iteration space lacks, and that is cut by slicing the factors.
    pub(super) fn hidden_depth(&self) -> Option<usize> {
        match self.product {
            Product::Conv(_) => Some(Self::INPUTS),
            Product::ConvInputGrad(..) => Some(Self::OUTPUTS),
            _ => None,
        }
    }

    /// The dimension of `role` along which the product can be sliced into smaller ones of its kind.
    pub(super) fn sliceable(&self, role: Role) -> Option<usize> {
        let dimensions = self.with_role(role);
        match self.conv() {
            None => dimensions.max_by_key(|&at| self.dimensions[at].size),
            Some(_) => dimensions.min().filter(|&at| !self.is_within_groups(at)),
        }
    }

    /// The positions along an axis of `tensor` that `length` positions of the dimension that it follows need.
    pub(super) fn reach(&self, tensor: usize, axis: usize, length: usize) -> usize {
        let reach = match self.axes[tensor][axis] {
            Follow::Under(_, window) => (length - 1) * window.stride + window.span(),
            Follow::Over(_, window) => (length + window.span() - 1).div_ceil(window.stride),
            _ => length,
        };
        reach.min(self.shapes[tensor][axis])
    }
}

type Described = (Vec<Dimension>, [Vec<Follow>; 3]);

/// The dimensions are the result's axes, then the summed one. A batch axis that one factor lacks is more of the other.
fn matmul(left: &Shape, result: &Shape, is_broadcast: impl Fn(usize, usize) -> bool) -> Described {
    let rank = result.rank();
    let role = |axis: usize| match rank - axis {
        1 => Role::Column,
        2 => Role::Row,
        _ if is_broadcast(1, axis) => Role::Row,
        _ if is_broadcast(0, axis) => Role::Column,
        _ => Role::Group,
    };
    let mut dimensions: Vec<_> = (0..rank).map(|axis| Dimension { role: role(axis), size: result[axis] }).collect();
    dimensions.push(Dimension { role: Role::Depth, size: left[rank - 1] });
    let axes = |tensor: usize, last: [usize; 2]| {
        let follow = |axis| if role(axis) == Role::sharing(tensor) { Follow::Nothing } else { Follow::Plain(axis) };
        (0..rank - 2).map(follow).chain(last.map(Follow::Plain)).collect()
    };
    (dimensions, [axes(0, [rank - 2, rank]), axes(1, [rank, rank - 1]), axes(RESULT, [rank - 2, rank - 1])])
}

/// The dimensions of a convolution that iterates over the positions of `field`, and its input, filters and output.
fn conv_parts(conv: &Conv, input: &Shape, output: &Shape, field: &Shape, roles: [Role; 3]) -> Described {
    let [of_field, of_inputs, of_outputs] = roles;
    let leading = [
        (Role::Group, conv.groups),
        (of_field, input[0]),
        (of_inputs, input[1] / conv.groups),
        (of_outputs, output[1] / conv.groups),
    ];
    let dimensions = leading.into_iter().chain(field[2..].iter().map(|&size| (of_field, size)));
    let positions = (0..conv.windows.len()).map(|axis| Follow::Plain(Problem::POSITIONS + axis));
    let activations = |channels| {
        [Follow::Plain(Problem::BATCH), Follow::Channels(channels)].into_iter().chain(positions.clone()).collect()
    };
    let filters = [Follow::Channels(Problem::OUTPUTS), Follow::Plain(Problem::INPUTS)];
    let filters = filters.into_iter().chain(conv.windows.iter().map(|_| Follow::Nothing)).collect();
    (
        dimensions.map(|(role, size)| Dimension { role, size }).collect(),
        [activations(Problem::INPUTS), filters, activations(Problem::OUTPUTS)],
    )
}

fn slid(mut axes: Vec<Follow>, conv: &Conv, follow: fn(usize, Window) -> Follow) -> Vec<Follow> {
    for (axis, &window) in conv.windows.iter().enumerate() {
        axes[2 + axis] = follow(Problem::POSITIONS + axis, window);
    }
    axes
}
