//! Bringing images to the size and the channels of an input.

use std::num::NonZeroU16;

use anyhow::{Context, Result, bail};
use poptorch_data::{Framing, Images, Rows};
use poptorch_ir::{Dim, Input};

use super::preprocessing::Recipe;

/// The pixels that feed `input`. Notes their size in `recipe`.
pub(super) fn pixels(images: &Images, input: &Input, recipe: &mut Recipe) -> Result<Rows> {
    let unsuited = || {
        format!(
            "input `{}` takes {input}, which is no batch of images with 1 or 3 channels; give it an array instead",
            input.name
        )
    };
    let sizes: Vec<_> = input.dims.iter().skip(1).map(Dim::size).collect();
    let (channels, declared, has_channels_last) = match sizes[..] {
        [channels @ Some(1 | 3), height, width] => (channels, [height, width], false),
        [height, width, channels @ Some(1 | 3)] => (channels, [height, width], true),
        [None, height, width] => (Some(3), [height, width], false),
        [height, width] => (Some(1), [height, width], false),
        [Some(_)] => (None, [None; 2], false),
        _ => bail!(unsuited()),
    };
    let [height, width] = match (declared, recipe.size) {
        ([Some(height), Some(width)], _) => [height, width],
        ([height, width], saved) => {
            let own = saved.map_or_else(|| images.size(), Ok)?;
            [height.unwrap_or(own[0]), width.unwrap_or(own[1])]
        }
    };
    let side = |side: usize| NonZeroU16::try_from(u16::try_from(side).ok()?).ok();
    let mut framing = Framing::new(side(height).with_context(unsuited)?, side(width).with_context(unsuited)?);
    if channels == Some(1) || sizes == [Some(height * width)] {
        framing = framing.grey();
    }
    if has_channels_last {
        framing = framing.channels_last();
    }
    recipe.size = Some([height, width]);
    let pixels = images.pixels(recipe.crop.into_iter().fold(framing, Framing::cropped))?;
    Ok(if sizes.len() == 2 { pixels.reshape_rows(&[height, width])? } else { pixels })
}
