//! Protobuf messages that keep the fields they do not model, which prost alone would drop.

use std::ops::{Deref, DerefMut};

use prost::bytes::{Buf, BufMut};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};

use crate::limits;

/// A message that models only some of its fields.
pub(crate) trait Partial: Message {
    /// The tags of those fields.
    const TAGS: &[u32];
}

/// The modelled fields of a message, and all its others as they were encoded.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lossless<M> {
    known: M,
    rest: Vec<u8>,
}

impl<M: Default> Default for Lossless<M> {
    fn default() -> Self {
        // prost makes each message this way. A list may have room for twice as many as it holds.
        limits::take(2 * size_of::<Self>());
        M::default().into()
    }
}

impl<M> From<M> for Lossless<M> {
    fn from(known: M) -> Self {
        Self { known, rest: Vec::new() }
    }
}

impl<M> Deref for Lossless<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.known
    }
}

impl<M> DerefMut for Lossless<M> {
    fn deref_mut(&mut self) -> &mut M {
        &mut self.known
    }
}

impl<M: Partial> Message for Lossless<M> {
    fn encode_raw(&self, buf: &mut impl BufMut) {
        self.known.encode_raw(buf);
        buf.put_slice(&self.rest);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buf: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        if !limits::take(if wire_type == WireType::LengthDelimited { 2 * size_of::<String>() } else { 0 }) {
            // Only prost can make its error.
            return encoding::decode_varint(&mut &[][..]).map(drop);
        }
        if M::TAGS.contains(&tag) {
            return self.known.merge_field(tag, wire_type, buf, context);
        }
        let size = match wire_type {
            WireType::Varint | WireType::LengthDelimited => None,
            WireType::ThirtyTwoBit => Some(4),
            WireType::SixtyFourBit => Some(8),
            // ONNX has no groups.
            WireType::StartGroup | WireType::EndGroup => return encoding::skip_field(wire_type, tag, buf, context),
        };
        encoding::encode_key(tag, wire_type, &mut self.rest);
        match (size, wire_type) {
            (Some(size), _) if size > buf.remaining() => return encoding::skip_field(wire_type, tag, buf, context),
            (Some(size), _) => self.rest.put(buf.take(size)),
            (None, WireType::Varint) => encoding::encode_varint(encoding::decode_varint(buf)?, &mut self.rest),
            (None, _) => {
                let mut bytes = Vec::new();
                encoding::bytes::merge(wire_type, &mut bytes, buf, context)?;
                encoding::encode_varint(bytes.len() as u64, &mut self.rest);
                self.rest.append(&mut bytes);
            }
        }
        Ok(())
    }

    fn encoded_len(&self) -> usize {
        self.known.encoded_len() + self.rest.len()
    }

    fn clear(&mut self) {
        self.known.clear();
        self.rest.clear();
    }
}

/// Declares partial messages. A field is its tag, prost's description of it, its name and its type.
macro_rules! messages {
    ($($Message:ident { $($tag:tt [$($kind:tt)*] $field:ident: $Type:ty,)* })*) => {$(
        #[derive(Clone, PartialEq, prost::Message)]
        pub(crate) struct $Message {
            $(#[prost($($kind)*, tag = $tag)] pub(crate) $field: $Type,)*
        }

        impl $crate::lossless::Partial for $Message {
            const TAGS: &[u32] = &[$($tag),*];
        }
    )*};
}

pub(crate) use messages;
