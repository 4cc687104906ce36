//! How a model is spread over IPUs, and what its backward pass computes again.

use crate::Options;
use crate::table::{Row, row};
use crate::value::Value;

choice! {
    /// How the parts of a model take turns on several IPUs.
    ExecutionMode {
        /// Each stage works on another micro-batch, at the same time.
        Pipelined,
        /// One IPU works at a time.
        Sharded,
        /// Phases run one after another, and their tensors wait off chip.
        Phased,
    }
}

choice! {
    /// How ops are assigned to IPUs.
    VirtualGraphMode {
        /// All to one.
        Off,
        /// As the model says.
        Manual,
        /// By a balanced split.
        Auto,
        /// By phase.
        ExecutionPhases,
    }
}

choice! {
    /// When tensors leave the chip between phases.
    Liveness {
        /// When no phase among the next two needs them.
        AlwaysLive,
        /// Also between the forward and the backward pass.
        OffChipAfterFwd,
        /// Also unless the very next phase needs them.
        OffChipAfterFwdNoOverlap,
        /// After every phase.
        OffChipAfterEachPhase,
    }
}

choice! {
    /// Which activations the backward pass computes again.
    Recomputation {
        /// Only those of the ops that the model marks.
        None,
        /// The forward pass is cut into ever shorter runs, each of which keeps only its smallest live set.
        Standard,
        /// Those of normalisations.
        NormOnly,
        /// All but each stage's inputs and the checkpoints.
        Pipeline,
        /// All but the checkpoints and what follows the last. Without checkpoints, they are chosen for the least memory.
        RecomputeAll,
    }
}

choice! {
    /// The order in which IPUs update their weights. All but `Serial` let them work at the same time.
    UpdateSchedule {
        /// Each as soon as it can.
        Scheduler,
        /// One after another.
        Serial,
        /// As `Scheduler`, which takes the fewest cycles.
        OverlapCycleOptimized,
        /// As `Scheduler`: an IPU's memory does not depend on what the others do meanwhile.
        OverlapMemoryOptimized,
    }
}

fields! {
    /// How the parts of a model take turns, if set.
    "execution_mode" => execution_mode, with_execution_mode: ExecutionMode as Option<ExecutionMode>;
    /// Whether stages overlap, or `None` for what the execution mode says.
    "enablePipelining" => pipelining, with_pipelining: bool as Option<bool>;
    /// How ops are assigned to IPUs, or `None` for the model's own placement if it has one, and else a balanced split.
    "virtualGraphMode" => virtual_graph_mode, with_virtual_graph_mode: VirtualGraphMode as Option<VirtualGraphMode>;
    /// Whether all phases run on one set of IPUs.
    "serial_phases_execution" => serial_phases, with_serial_phases: bool;
    /// Whether the backward pass starts in a phase of its own.
    "separate_backward_phase" => separate_backward_phase, with_separate_backward_phase: bool;
    /// When tensors leave the chip between phases.
    "tensors_liveness" => liveness, with_liveness: Liveness;
    /// The number of forward phases, or 0 for those that the model names, or else one for each layer.
    "executionPhaseSettings.phases" => phases, with_phases: usize;
    /// What the backward pass computes again, or `None` for `Pipeline` in a pipeline and else nothing.
    "autoRecomputation" => recomputation, with_recomputation: Recomputation as Option<Recomputation>;
    /// The order in which IPUs update their weights.
    "accumulateOuterFragmentSettings.schedule" => update_schedule, with_update_schedule: UpdateSchedule;
    /// Whether an IPU's all-reduces come side by side, before its updates.
    "replicatedCollectivesSettings.prepareScheduleForMergingCollectives"
        => grouped_collectives, with_grouped_collectives: bool;
    /// Whether they are then one all-reduce.
    "replicatedCollectivesSettings.mergeAllReduceCollectives" => merged_collectives, with_merged_collectives: bool;
}

impl Options {
    /// The mode that `execution_mode`, `enablePipelining` and `virtualGraphMode` ask for between them, if any does.
    pub fn strategy(&self) -> Option<ExecutionMode> {
        let has_phases = self.virtual_graph_mode() == Some(VirtualGraphMode::ExecutionPhases);
        match (self.execution_mode(), self.pipelining()) {
            (None, _) if has_phases => Some(ExecutionMode::Phased),
            (None | Some(ExecutionMode::Pipelined), Some(false)) => Some(ExecutionMode::Sharded),
            (None, Some(true)) => Some(ExecutionMode::Pipelined),
            (mode, _) => mode,
        }
    }

    /// The sets of IPUs that take phases in turn. Its key is `executionPhaseSettings.stages`.
    pub fn phase_sets(&self) -> usize {
        let row = row!("executionPhaseSettings.stages");
        match self.given.get(&row).cloned().unwrap_or_else(|| self.initial(row)) {
            Value::Whole(sets) => sets.max(1) as usize,
            _ => 1,
        }
    }

    /// The IPU of each layer, or nothing if that is left to the model or to the compiler. Its key is `placement`.
    pub fn placement(&self) -> Vec<usize> {
        self.numbers(row!("placement"))
    }

    /// Sets [`placement`](Self::placement).
    #[must_use]
    pub fn with_placement(self, ipus: impl IntoIterator<Item = usize>) -> Self {
        let ipus = Value::Items(ipus.into_iter().map(|ipu| ipu.to_string()).collect());
        self.with(row!("placement"), Value::Auto).with(row!("placement"), ipus)
    }

    /// The names of the tensors that are marked as checkpoints. Its key is `recomputation_checkpoints`.
    pub fn recomputation_checkpoints(&self) -> &[String] {
        self.items(row!("recomputation_checkpoints"))
    }

    /// The IPUs that update their weights alone. Its key is `accumulateOuterFragmentSettings.excludedVirtualGraphs`.
    pub fn unoverlapped_ipus(&self) -> Vec<usize> {
        self.numbers(row!("accumulateOuterFragmentSettings.excludedVirtualGraphs"))
    }

    fn numbers(&self, row: Row) -> Vec<usize> {
        self.items(row).iter().filter_map(|item| item.parse().ok()).collect()
    }
}
