//! A port that moves through the caller's buffer, one chunk for each micro-batch.

use std::{ptr, slice};

use poptorch_hostio::{Batching, Returned, Timestamps, Transfer, Turn, add_elements};
use poptorch_program::{Storage, VariableId};

use crate::pages::Pages;
use crate::{EngineError, Step};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    variable: VariableId,
    flow: Flow,
    start: *mut u8,
    chunk_bytes: usize,
    is_aligned: bool,
    /// Room for one chunk, if the buffer is not aligned or chunks are summed.
    staging: *mut u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Flow {
    In,
    Out(Returned),
    /// The buffer holds the state of every replica but the `first`.
    Replicas {
        first: *mut u8,
    },
}

impl Stream {
    /// Refuses a `buffer` that does not hold exactly so many `chunks` of the variable.
    #[inline]
    pub(crate) fn new(
        step: &mut Step,
        variable: VariableId,
        flow: Flow,
        buffer: *mut [u8],
        chunks: usize,
    ) -> Result<Self, EngineError> {
        let (port, start, found) = (step.port(variable)?, buffer.cast::<u8>(), buffer.len());
        let expected = port.bytes.saturating_mul(chunks);
        if found != expected {
            return Err(EngineError::BufferSize { variable: step.describe(variable), expected, found });
        }
        let is_aligned = found == 0 || start.addr() & (port.alignment - 1) == 0;
        let staging = match flow {
            Flow::Replicas { .. } if !is_aligned => {
                let (variable, alignment) = (step.describe(variable), port.alignment);
                return Err(EngineError::BufferAlignment { variable, alignment });
            }
            _ if !is_aligned || flow == Flow::Out(Returned::Sum) => staging(step, variable, port.bytes)?,
            _ => ptr::null_mut(),
        };
        Ok(Self { variable, flow, start, chunk_bytes: port.bytes, is_aligned, staging })
    }

    /// Points the port at what `turn` reads or writes.
    ///
    /// # Safety
    /// The stream was made for `step`, with the chunks that `batching` gives its flow, and `turn` is one of those of
    /// `batching`. Its buffers are still borrowed, mutably unless it is an input.
    #[inline]
    pub(crate) unsafe fn begin(
        self,
        step: &mut Step,
        batching: &Batching,
        turn: Turn,
        timestamps: Option<&Timestamps>,
    ) -> Result<(), EngineError> {
        let place = match self.flow {
            Flow::In => {
                self.record(step, timestamps, Transfer::InputRequested);
                let mut place = self.chunk(batching.input_chunk(turn));
                if !self.is_aligned {
                    // SAFETY: the chunk lies in the caller's buffer, and the staging is as large and is the step's own.
                    unsafe { ptr::copy_nonoverlapping(place, self.staging, self.chunk_bytes) };
                    place = self.staging;
                }
                self.record(step, timestamps, Transfer::InputComplete);
                place
            }
            Flow::Out(returned) => match batching.delivery(turn, returned) {
                delivery if self.is_aligned && !delivery.is_added => self.chunk(delivery.chunk),
                _ => self.staging,
            },
            Flow::Replicas { first } => turn.replica.checked_sub(1).map_or(first, |other| self.chunk(other)),
        };
        step.point(self.variable, place, self.chunk_bytes)
    }

    /// Delivers what `turn` has left in the staging.
    ///
    /// # Safety
    /// As for [`begin`](Self::begin).
    #[inline]
    pub(crate) unsafe fn end(self, step: &Step, batching: &Batching, turn: Turn, timestamps: Option<&Timestamps>) {
        let Flow::Out(returned) = self.flow else { return };
        let delivery = batching.delivery(turn, returned);
        let timestamps = timestamps.filter(|_| delivery.is_last);
        self.record(step, timestamps, Transfer::OutputRequested);
        if delivery.is_added || (!self.is_aligned && (delivery.is_last || returned == Returned::Sum)) {
            // SAFETY: the chunk lies in a buffer that is borrowed mutably, and the staging is as large and is the
            // step's own. No program is running.
            let (chunk, staged) = unsafe {
                let chunk = slice::from_raw_parts_mut(self.chunk(delivery.chunk), self.chunk_bytes);
                (chunk, slice::from_raw_parts(self.staging, self.chunk_bytes))
            };
            match delivery.is_added {
                true => add_elements(step.executable.program.variable(self.variable).ty.dtype, chunk, staged),
                false => chunk.copy_from_slice(staged),
            }
        }
        self.record(step, timestamps, Transfer::OutputComplete);
    }

    #[inline]
    pub(crate) fn name<'a>(step: &Step<'a>, variable: VariableId) -> &'a str {
        match &step.executable.program.variable(variable).storage {
            Storage::Input(name) | Storage::Output(name) | Storage::State(name) => name,
            _ => "loss",
        }
    }

    #[inline]
    fn chunk(&self, number: usize) -> *mut u8 {
        self.start.wrapping_add(number * self.chunk_bytes)
    }

    #[inline]
    fn record(&self, step: &Step, timestamps: Option<&Timestamps>, transfer: Transfer) {
        if let Some(timestamps) = timestamps {
            timestamps.record(transfer, Self::name(step, self.variable));
        }
    }
}

/// The workspace's room for one chunk of `variable`, which is made when it is first needed.
fn staging(step: &mut Step, variable: VariableId, bytes: usize) -> Result<*mut u8, EngineError> {
    let staging = &mut step.workspace().staging;
    if let Some((_, pages)) = staging.iter().find(|(known, _)| *known == variable) {
        return Ok(pages.at(0));
    }
    let pages = Pages::new(bytes)?;
    let start = pages.at(0);
    staging.push((variable, pages));
    Ok(start)
}
