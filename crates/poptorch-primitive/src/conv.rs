//! Which elements a convolution and its two gradients multiply.

use std::ops::Range;

use poptorch_tensor::Shape;
use serde::{Deserialize, Serialize};

use crate::error::{check_rank, check_shape, invalid};
use crate::region::{Index, joined, moved};
use crate::window::{covered, covering, slide, tapped, taps};
use crate::{PrimitiveError, Region, Rounding, Window};

/// Takes the indices of two elements that are multiplied.
type Take<'a> = &'a mut dyn FnMut(&[usize], &[usize]);

/// The geometry of a convolution.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Conv {
    /// One window for each spatial axis.
    pub windows: Vec<Window>,
    /// Channels and filters are cut into this many runs; a filter sees only the channels of its own.
    pub groups: usize,
}

impl Conv {
    /// A convolution in `groups` groups.
    pub fn new(windows: Vec<Window>, groups: usize) -> Self {
        Self { windows, groups }
    }

    pub(crate) fn output_shape(&self, input: &Shape, filters: &Shape) -> Result<Shape, PrimitiveError> {
        check_rank("the filters, as [filters, channels, taps…],", filters, self.windows.len() + 2)?;
        let output = slide(&self.windows, input, Rounding::Floor)?.with(1, filters[0]);
        if input[1] != filters[1].saturating_mul(self.groups) {
            let (found, each, groups) = (input[1], filters[1], self.groups);
            let problem = format!(
                "the input has {found} but the filters take {each} in each of {groups} group(s); \
                 give the input as [batch, channels, positions…] with as many channels as the filters take"
            );
            return Err(invalid("channels", problem));
        }
        check_shape("the filters", filters, &self.filter_shape(input, &output)?)?;
        Ok(output)
    }

    pub(crate) fn filter_shape(&self, input: &Shape, output: &Shape) -> Result<Shape, PrimitiveError> {
        check_rank("the input", input, self.windows.len() + 2)?;
        check_rank("the output", output, self.windows.len() + 2)?;
        let (channels, filters, groups) = (input[1], output[1], self.groups);
        if [channels, filters].iter().any(|&count| count == 0 || !count.is_multiple_of(groups)) {
            let problem = format!("{channels} channels and {filters} filters do not make {groups} equal groups");
            return Err(invalid("groups", problem));
        }
        Ok([filters, channels / groups].into_iter().chain(self.windows.iter().map(|window| window.size)).collect())
    }

    pub(crate) fn forward_regions(&self, input: &Shape, filters: &Shape, block: &Region) -> [Region; 2] {
        let channels = across(&block[1], filters[0] / self.groups, filters[1]);
        [covered(&self.windows, input, block).with(1, channels), Region::whole(filters).with(0, block[1].clone())]
    }

    pub(crate) fn input_grad_regions(&self, output: &Shape, filters: &Shape, block: &Region) -> [Region; 2] {
        let (channels, each) = (&block[1], filters[1]);
        let used = across(channels, each, filters[0] / self.groups);
        let first = channels.start % each;
        let within_group = if first + channels.len() <= each { first..first + channels.len() } else { 0..each };
        let of_filters = Region::whole(filters).with(0, used.clone()).with(1, within_group);
        [covering(&self.windows, output, block).with(1, used), of_filters]
    }

    pub(crate) fn filter_grad_regions(
        &self,
        input: &Shape,
        output: &Shape,
        block: &Region,
        summed: &[Range<usize>],
    ) -> [Region; 2] {
        let each = input[1] / self.groups;
        let groups = across(&block[0], output[1] / self.groups, each);
        let channels =
            if groups.is_empty() { groups } else { groups.start + block[1].start..groups.end - each + block[1].end };
        let of_output: Region = [&summed[0], &block[0]].into_iter().chain(&summed[1..]).cloned().collect();
        [covered(&self.windows, input, &of_output).with(1, channels), of_output]
    }

    pub(crate) fn forward_terms(&self, input: &Shape, filters: &Shape, at: &[usize], take: Take) {
        let first_channel = at[1] / (filters[0] / self.groups) * filters[1];
        taps(&self.windows).for_each(|tap| {
            let Some(source) = tapped(&self.windows, input, at, tap) else { return };
            for channel in 0..filters[1] {
                take(&moved(&source, 1, first_channel + channel), &joined(&[at[1], channel], tap));
            }
        });
    }

    pub(crate) fn input_grad_terms(&self, output: &Shape, filters: &Shape, at: &[usize], take: Take) {
        let window_of = |tap: &[usize]| {
            let mut index = Index::from_slice(at);
            for (axis, (window, tap)) in (2..).zip(self.windows.iter().zip(tap)) {
                let start = (at[axis] + window.padding.0).checked_sub(tap * window.dilation)?;
                let number = start / window.stride;
                index[axis] = (start % window.stride == 0 && number < output[axis]).then_some(number)?;
            }
            Some(index)
        };
        taps(&self.windows).for_each(|tap| {
            let Some(source) = window_of(tap) else { return };
            for filter in across(&(at[1]..at[1] + 1), filters[1], filters[0] / self.groups) {
                take(&moved(&source, 1, filter), &joined(&[filter, at[1] % filters[1]], tap));
            }
        });
    }

    pub(crate) fn filter_grad_terms(
        &self,
        input: &Shape,
        output: &Shape,
        summed: &[Range<usize>],
        at: &[usize],
        take: Take,
    ) {
        let channel = at[0] / (output[1] / self.groups) * (input[1] / self.groups) + at[1];
        Region::from(summed).for_each(|position| {
            let window = joined(&[position[0], at[0]], &position[1..]);
            if let Some(source) = tapped(&self.windows, input, &window, &at[2..]) {
                take(&moved(&source, 1, channel), &window);
            }
        });
    }
}

/// The members, in groups of `to`, of every group that `range` touches in groups of `from`.
fn across(range: &Range<usize>, from: usize, to: usize) -> Range<usize> {
    if range.is_empty() { 0..0 } else { range.start / from * to..range.end.div_ceil(from) * to }
}
