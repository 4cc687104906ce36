//! The text form of a tile program. It depends on nothing but the program.

use std::fmt::{self, Display, Formatter};

use poptorch_primitive::Primitive;

use super::{Action, Blocks, Grid, Lane, Mapping, Method, Step, TileProgram, Vertex, Work};
use crate::{Operand, Storage, VariableId};

/// One line for each variable, then each routine's steps, with a line for each piece of work.
impl Display for TileProgram {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "target {}", self.target())?;
        for (id, variable) in self.variables() {
            let storage = match &variable.storage {
                Storage::Scratch => "scratch".into(),
                Storage::Constant(_) => "constant".into(),
                Storage::Input(name) => format!("input {name:?}"),
                Storage::Output(name) => format!("output {name:?}"),
                Storage::State(name) => format!("state {name:?}"),
                Storage::Loss => "loss".into(),
            };
            let depth = if variable.depth > 1 { format!(" x {}", variable.depth) } else { String::new() };
            let place = if variable.is_off_chip { "off chip".into() } else { format!("as {}", variable.mapping) };
            writeln!(f, "{} {:?} = {storage} {}{depth} {place}", name(&id), variable.name, variable.ty)?;
        }
        self.routines().iter().enumerate().try_for_each(|(number, routine)| {
            match self.stages().get(number) {
                Some(ipu) => writeln!(f, "stage {:?} on IPU {ipu}", routine.name)?,
                None => writeln!(f, "routine {:?}", routine.name)?,
            }
            write_steps(f, &routine.steps, 1)
        })
    }
}

/// Its splits and its tiles, as in `[8/2*3,6/3*1] on 0..6 from 2`, where the first block is on tile 2.
impl Display for Grid {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] on ", joined(self.splits(), ToString::to_string, ","))?;
        match (self.tiles(), self.tile(0)) {
            (tiles, first) if tiles.len() == 1 => write!(f, "{first}"),
            (tiles, first) if first == tiles.start => write!(f, "{tiles:?}"),
            (tiles, first) => write!(f, "{tiles:?} from {first}"),
        }
    }
}

impl Display for Mapping {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.pieces() {
            [] => f.write_str("nothing"),
            pieces => f.write_str(&joined(pieces, ToString::to_string, " and ")),
        }
    }
}

fn write_steps(f: &mut Formatter<'_>, steps: &[Step], depth: usize) -> fmt::Result {
    let indent = "  ".repeat(depth);
    for Step { label, op, action, lane, .. } in steps {
        let lane = if *lane == Lane::All { String::new() } else { format!(" in lane {lane:?}") };
        writeln!(f, "{indent}{op} {label:?}: {}{lane}", heading(action))?;
        match action {
            Action::Compute(works) => works.iter().try_for_each(|work| match work {
                Work::Blocks(blocks) => writeln!(f, "{indent}  {}", of_blocks(blocks)),
                Work::Vertex(vertex) => writeln!(f, "{indent}  {}", of_vertex(vertex)),
            })?,
            Action::If { then, otherwise, .. } => {
                write_steps(f, then, depth + 1)?;
                writeln!(f, "{indent}otherwise")?;
                write_steps(f, otherwise, depth + 1)?;
            }
            Action::Serial(trips) => trips.iter().enumerate().try_for_each(|(number, trip)| {
                writeln!(f, "{indent}  trip {number}")?;
                write_steps(f, trip, depth + 2)
            })?,
            _ => action.bodies().into_iter().try_for_each(|body| write_steps(f, body, depth + 1))?,
        }
    }
    Ok(())
}

fn heading(action: &Action) -> String {
    match action {
        Action::Compute(_) => "compute".into(),
        Action::Load(variables) => format!("load {}", joined(variables, name, " ")),
        Action::Store(variables) => format!("store {}", joined(variables, name, " ")),
        Action::Host { inputs, outputs, .. } => format!("host({}) -> ({})", operands(inputs), operands(outputs)),
        Action::Fetch { from, to } => format!("fetch {} -> {}", name(from), operand(to)),
        Action::Evict { from, to } => format!("evict {} -> {}", operand(from), name(to)),
        Action::Collective { collective, inputs, outputs } => {
            format!(
                "{}({}) -> ({}) among {}",
                collective.kind.name(),
                operands(inputs),
                operands(outputs),
                collective.replicas
            )
        }
        Action::Repeat { count, .. } => format!("repeat {count}"),
        Action::Serial(_) => "serial".into(),
        Action::If { condition, .. } => format!("if {}", operand(condition)),
        Action::Unchanged { operands, .. } => format!("unchanged {}", fields(operands)),
    }
}

fn of_blocks(blocks: &Blocks) -> String {
    let primitive = blocks.computation.primitive();
    let what = match (blocks.method, primitive) {
        (Method::Copy, _) => "copy".into(),
        (_, Primitive::Map(map)) => format!("map {}", map.expr),
        (_, Primitive::Reduce(reduce)) => format!("reduce {:?} {:?} {}", reduce.reduction, reduce.axes, reduce.expr),
        (_, Primitive::Contraction(product)) if !product.epilogue.is_identity() => {
            format!("{} {}", primitive.name(), product.epilogue)
        }
        _ => primitive.name().into(),
    };
    let unit = match blocks.method {
        Method::Amp => " by amp",
        Method::AmpSwapped => " by swapped amp",
        Method::Vector | Method::Copy => "",
    };
    format!("{what} ({}) -> ({}) over {}{unit}", operands(blocks.inputs()), operands(blocks.outputs()), blocks.grid)
}

fn of_vertex(Vertex { name, tile, inputs, outputs, cycles, .. }: &Vertex) -> String {
    format!("vertex {name:?} ({}) -> ({}) on {tile} cycles={cycles}", fields(inputs), fields(outputs))
}

fn name(variable: &VariableId) -> String {
    format!("%{}", variable.index())
}

/// The variable, the offset, and the size and stride of each axis.
fn operand(Operand { variable, layout }: &Operand) -> String {
    let axes: Vec<_> = layout.shape().iter().zip(layout.strides()).collect();
    let axis = |&(&size, stride): &(&usize, _)| if size == 1 { "1".into() } else { format!("{size}:{stride}") };
    let offset = if layout.offset() == 0 { String::new() } else { format!("{:+}", layout.offset()) };
    format!("{}{offset}[{}]", name(variable), joined(&axes, axis, ","))
}

fn operands(list: &[Operand]) -> String {
    joined(list, operand, " ")
}

fn fields(list: &[(String, Operand)]) -> String {
    joined(list, |(field, connected)| format!("{field}={}", operand(connected)), " ")
}

fn joined<T>(items: &[T], text: impl Fn(&T) -> String, separator: &str) -> String {
    items.iter().map(text).collect::<Vec<_>>().join(separator)
}
