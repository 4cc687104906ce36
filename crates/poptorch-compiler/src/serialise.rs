//! The options on batch and matmul serialisation.

use poptorch_passes::{BatchSlices, Serialiser};

use crate::{Graph, Options, Serialisation, SerialisationMode};

/// What `options` have a step of `model` make in pieces.
pub(crate) fn serialiser(model: &Graph, options: &Options) -> Serialiser {
    let mut serialiser = Serialiser::default();
    for (glob, pieces) in options.serialised_matmuls() {
        let modes =
            [SerialisationMode::InputChannels, SerialisationMode::ReducingDim, SerialisationMode::OutputChannels];
        let mark = Serialisation::new(modes[pieces.size], pieces.factor);
        serialiser = serialiser.with_matmuls(glob, if pieces.keeps_precision { mark.keep_precision() } else { mark });
    }
    if !options.matmul_serialisation() {
        serialiser = serialiser.without_matmuls();
    }
    if options.batch_serialisation() < 2 {
        return serialiser;
    }
    let slices = BatchSlices::new(options.batch_serialisation(), model.inputs().map(|(_, input)| input.name.clone()));
    let slices = options.micro_batch_size().into_iter().fold(slices, BatchSlices::of_full_batch);
    let keys = [
        ("ipu", options.join_between_ipus()),
        ("phase", options.join_between_phases()),
        ("stage", options.join_between_stages()),
    ];
    let joining = keys.into_iter().filter(|&(_, joins)| joins);
    serialiser.with_batch_slices(joining.fold(slices, |slices, (key, _)| slices.joined_at(key)))
}
