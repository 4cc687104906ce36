//! `TensorProto`, written out by hand so that a weight is read once, into the tensor that graphs and sessions share.

use std::borrow::Cow;

use poptorch_tensor::{DType, Tensor};
use prost::bytes::{Buf, BufMut, Bytes};
use prost::encoding::{self, DecodeContext, WireType, bytes, double, float, int32, int64, message, string, uint64};
use prost::{DecodeError, Message};

use crate::lossless::{Lossless, Partial};
use crate::proto::Entry;

/// Smaller data is not worth a read of its own.
const SMALLEST_UNREAD: usize = 1024;

const RAW_DATA: u32 = 9;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TensorProto {
    pub(crate) dims: Vec<i64>,
    pub(crate) data_type: Option<i32>,
    pub(crate) float_data: Vec<f32>,
    pub(crate) int32_data: Vec<i32>,
    pub(crate) int64_data: Vec<i64>,
    pub(crate) name: Option<String>,
    pub(crate) raw_data: Option<Bytes>,
    pub(crate) double_data: Vec<f64>,
    pub(crate) uint64_data: Vec<u64>,
    pub(crate) external_data: Vec<Lossless<Entry>>,
    pub(crate) data_location: Option<i32>,
    /// The value, in place of all the fields of data. It is encoded as `raw_data`.
    pub(crate) held: Option<Tensor>,
    /// Raw data that decoding stepped over. Opening a model leaves none.
    pub(crate) unread: Option<Unread>,
}

/// A place in the file that is being decoded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Unread {
    /// From the start of the data to the end of the file, which is all that a decoder knows of its position.
    pub(crate) before_end: usize,
    pub(crate) length: usize,
}

impl TensorProto {
    pub(crate) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    pub(crate) fn data_type(&self) -> i32 {
        self.data_type.unwrap_or_default()
    }

    pub(crate) fn data_location(&self) -> i32 {
        self.data_location.unwrap_or_default()
    }

    /// Takes a field of little-endian elements, unless it is large and `buf` has yet to fetch it.
    fn merge_raw(&mut self, tag: u32, buf: &mut impl Buf, context: DecodeContext) -> Result<(), DecodeError> {
        let length = encoding::decode_varint(buf)?;
        let fitting = usize::try_from(length).ok().filter(|&length| length <= buf.remaining());
        if let Some(length) = fitting.filter(|&length| length > buf.chunk().len().max(SMALLEST_UNREAD)) {
            self.unread = Some(Unread { before_end: buf.remaining(), length });
            buf.advance(length);
            return Ok(());
        }
        let mut prefix = Vec::new();
        encoding::encode_varint(length, &mut prefix);
        let (field, wire_type) = (&mut prefix.as_slice().chain(buf), WireType::LengthDelimited);
        match tag {
            RAW_DATA => bytes::merge(wire_type, self.raw_data.get_or_insert_default(), field, context),
            _ => float::merge_repeated(wire_type, &mut self.float_data, field, context),
        }
    }
}

/// The bytes of `tensor` as files hold them.
pub(crate) fn little_endian(tensor: &Tensor) -> Cow<'_, [u8]> {
    let mut bytes = Cow::from(tensor.bytes());
    if cfg!(target_endian = "big") {
        swap_unless_little_endian(bytes.to_mut(), tensor.dtype());
    }
    bytes
}

pub(crate) fn swap_unless_little_endian(bytes: &mut [u8], dtype: DType) {
    if cfg!(target_endian = "big") {
        bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
}

impl Partial for TensorProto {
    const TAGS: &[u32] = &[1, 2, 4, 5, 7, 8, RAW_DATA, 10, 11, 13, 14];
}

impl Message for TensorProto {
    fn encode_raw(&self, buf: &mut impl BufMut) {
        int64::encode_repeated(1, &self.dims, buf);
        self.data_type.iter().for_each(|code| int32::encode(2, code, buf));
        float::encode_packed(4, &self.float_data, buf);
        int32::encode_packed(5, &self.int32_data, buf);
        int64::encode_packed(7, &self.int64_data, buf);
        self.name.iter().for_each(|name| string::encode(8, name, buf));
        if let Some(data) = self.held.as_ref().map(little_endian).as_deref().or(self.raw_data.as_deref()) {
            encoding::encode_key(RAW_DATA, WireType::LengthDelimited, buf);
            encoding::encode_varint(data.len() as u64, buf);
            buf.put_slice(data);
        }
        double::encode_packed(10, &self.double_data, buf);
        uint64::encode_packed(11, &self.uint64_data, buf);
        message::encode_repeated(13, &self.external_data, buf);
        self.data_location.iter().for_each(|place| int32::encode(14, place, buf));
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buf: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let is_packed = wire_type == WireType::LengthDelimited;
        match tag {
            1 => int64::merge_repeated(wire_type, &mut self.dims, buf, context),
            2 => int32::merge(wire_type, self.data_type.get_or_insert_default(), buf, context),
            // Packed floats are laid out as raw data is.
            4 if is_packed && self.data_type == Some(1) && self.float_data.is_empty() && self.unread.is_none() => {
                self.merge_raw(tag, buf, context)
            }
            4 => float::merge_repeated(wire_type, &mut self.float_data, buf, context),
            5 => int32::merge_repeated(wire_type, &mut self.int32_data, buf, context),
            7 => int64::merge_repeated(wire_type, &mut self.int64_data, buf, context),
            8 => string::merge(wire_type, self.name.get_or_insert_default(), buf, context),
            RAW_DATA => {
                encoding::check_wire_type(WireType::LengthDelimited, wire_type)?;
                self.merge_raw(tag, buf, context)
            }
            10 => double::merge_repeated(wire_type, &mut self.double_data, buf, context),
            11 => uint64::merge_repeated(wire_type, &mut self.uint64_data, buf, context),
            13 => message::merge_repeated(wire_type, &mut self.external_data, buf, context),
            14 => int32::merge(wire_type, self.data_location.get_or_insert_default(), buf, context),
            _ => encoding::skip_field(wire_type, tag, buf, context),
        }
    }

    fn encoded_len(&self) -> usize {
        let raw = self.held.as_ref().map(Tensor::bytes).or(self.raw_data.as_deref()).map(<[u8]>::len);
        int64::encoded_len_repeated(1, &self.dims)
            + self.data_type.map_or(0, |code| int32::encoded_len(2, &code))
            + float::encoded_len_packed(4, &self.float_data)
            + int32::encoded_len_packed(5, &self.int32_data)
            + int64::encoded_len_packed(7, &self.int64_data)
            + self.name.as_ref().map_or(0, |name| string::encoded_len(8, name))
            + raw.map_or(0, |length| encoding::key_len(RAW_DATA) + prost::length_delimiter_len(length) + length)
            + double::encoded_len_packed(10, &self.double_data)
            + uint64::encoded_len_packed(11, &self.uint64_data)
            + message::encoded_len_repeated(13, &self.external_data)
            + self.data_location.map_or(0, |place| int32::encoded_len(14, &place))
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}
