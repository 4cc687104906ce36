//! From an image file to the pixels that a model takes.

use std::io::{self, Read};
use std::num::NonZeroU16;

use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, RgbImage};
use poptorch_tensor::Shape;

use crate::FileProblem;
use crate::source::Source;

/// Above any camera's, and about where Pillow refuses too.
const MOST_PIXELS: u64 = 1 << 27;

/// The size and the channels that images are brought to. As in Pillow's `convert`, alpha is dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Framing {
    height: u32,
    width: u32,
    channels: usize,
    has_channels_last: bool,
    crop: Option<f64>,
}

impl Framing {
    /// Red, green and blue planes, stretched to this size by bilinear interpolation with antialiasing.
    pub fn new(height: NonZeroU16, width: NonZeroU16) -> Self {
        Self {
            height: height.get().into(),
            width: width.get().into(),
            channels: 3,
            has_channels_last: false,
            crop: None,
        }
    }

    /// One plane of brightness.
    pub fn grey(self) -> Self {
        Self { channels: 1, ..self }
    }

    /// Each pixel's channels side by side.
    pub fn channels_last(self) -> Self {
        Self { has_channels_last: true, ..self }
    }

    /// Keeps an image's proportions, and takes the middle `share` of the most that fits, from 0.1 to 1.
    ///
    /// For a size of 224, 0.875 is torchvision's `Resize(256)` and `CenterCrop(224)`.
    pub fn cropped(self, share: f64) -> Self {
        Self { crop: Some(if share.is_nan() { 1.0 } else { share.clamp(0.1, 1.0) }), ..self }
    }

    pub(super) fn shape(&self, rows: usize) -> Shape {
        let (channels, height, width) = (self.channels, self.height as usize, self.width as usize);
        if self.has_channels_last { [rows, height, width, channels] } else { [rows, channels, height, width] }.into()
    }

    /// Fills `room`, which has one row's bytes.
    pub(super) fn decode(&self, source: &Source, room: &mut [u8]) -> Result<(), FileProblem> {
        let (decoder, orientation) = open(source)?;
        if is_cut_jpeg(source.reader()).map_err(FileProblem::decoding)? {
            return Err(FileProblem::Image { detail: "it is cut short".into() });
        }
        let mut image = DynamicImage::from_decoder(decoder).map_err(problem)?;
        image.apply_orientation(orientation);
        let image = self.resized(image.into_rgb8())?;
        let plane = room.len() / self.channels;
        for (at, &image::Rgb([red, green, blue])) in image.pixels().enumerate() {
            match (self.channels, self.has_channels_last) {
                (1, _) => room[at] = brightness([red, green, blue]),
                (_, true) => room[3 * at..][..3].copy_from_slice(&[red, green, blue]),
                _ => (room[at], room[plane + at], room[2 * plane + at]) = (red, green, blue),
            }
        }
        Ok(())
    }

    fn resized(&self, image: RgbImage) -> Result<RgbImage, FileProblem> {
        let (from, to) = (<[u32; 2]>::from(image.dimensions()), [self.width, self.height]);
        let [width, height] = self.crop.map_or(to, |share| {
            let factor = |side: usize| (f64::from(to[side]) / share).floor() / f64::from(from[side]);
            // The margin keeps the shorter side from being rounded down a whole pixel.
            [0, 1].map(|side| ((factor(0).max(factor(1)) * f64::from(from[side]) + 1e-6) as u32).max(to[side]))
        });
        // Resizing holds the new height at the old width, in floats.
        check_size(width.max(from[0]), height)?;
        let image =
            if from == [width, height] { image } else { imageops::resize(&image, width, height, FilterType::Triangle) };
        let margin = |spare: u32| (f64::from(spare) / 2.0).round_ties_even() as u32;
        Ok(imageops::crop_imm(&image, margin(width - to[0]), margin(height - to[1]), to[0], to[1]).to_image())
    }
}

/// The height and the width, upright.
pub(super) fn size(source: &Source) -> Result<[usize; 2], FileProblem> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let (decoder, orientation) = open(source)?;
    let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize);
    let is_turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    Ok(if is_turned { [width, height] } else { [height, width] })
}

fn open(source: &Source) -> Result<(impl ImageDecoder, Orientation), FileProblem> {
    let reader = ImageReader::new(source.reader()).with_guessed_format().map_err(FileProblem::decoding)?;
    let mut decoder = reader.into_decoder().map_err(problem)?;
    let (width, height) = decoder.dimensions();
    check_size(width, height)?;
    let orientation = decoder.orientation().map_err(problem)?;
    Ok((decoder, orientation))
}

/// Whether it is a JPEG that lacks its end marker. The decoder would make up the missing pixels.
fn is_cut_jpeg(mut reader: impl Read) -> io::Result<bool> {
    let mut bytes = Vec::new();
    (&mut reader).take(2).read_to_end(&mut bytes)?;
    if bytes != [0xff, 0xd8] {
        return Ok(false);
    }
    reader.read_to_end(&mut bytes)?;
    // A thumbnail in front of the pixels has an end marker of its own.
    let mut rest = &bytes[2..];
    while let [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    Ok(!rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9]))
}

fn check_size(width: u32, height: u32) -> Result<(), FileProblem> {
    match u64::from(width) * u64::from(height) {
        1..=MOST_PIXELS => Ok(()),
        pixels => Err(FileProblem::Image { detail: format!("it needs {pixels} pixels, of 1 to {MOST_PIXELS}") }),
    }
}

fn problem(error: ImageError) -> FileProblem {
    FileProblem::Image { detail: error.to_string() }
}

/// By the weights of ITU-R 601, as Pillow has them.
fn brightness(colour: [u8; 3]) -> u8 {
    let [red, green, blue] = colour.map(u32::from);
    ((19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16) as u8
}
