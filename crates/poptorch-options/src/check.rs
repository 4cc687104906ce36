//! What a session asks of its options as a whole.

use crate::key::{Initial, Support};
use crate::table::{Row, row};
use crate::value::Value;
use crate::{ExecutionMode, OptionError, Options, OutputMode, VirtualGraphMode};

impl Options {
    /// Refuses the first option that is out of range, then one at odds with another, then one that cannot be honoured.
    pub fn check(&self) -> Result<(), OptionError> {
        self.check_ranges()?;
        self.check_agreement()?;
        self.given.iter().try_for_each(|(&row, value)| self.check_support(row, value))
    }

    /// What is allowed but probably not meant. A session logs these.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (&row, value) in &self.given {
            let (key, initial) = (row.key(), self.initial(row));
            if let Initial::Derived(rule, _) = key.initial
                && initial != *value
            {
                let (name, value, initial) = (key.name, self.print(row), key.domain.print(&initial));
                warnings.push(format!("option `{name}` is set to {value}, in place of {initial} (from {rule})"));
            }
        }
        for (row, warning) in [
            (row!("logDir"), "option `logDir` is ignored; set `log_dir`"),
            (
                row!("defaultPrefetchBufferingDepth"),
                "option `defaultPrefetchBufferingDepth` is now `defaultBufferingDepth`",
            ),
        ] {
            warnings.extend(self.given.contains_key(&row).then(|| warning.into()));
        }
        if self.output_return_period() > 1 && self.output_mode() != Some(OutputMode::EveryN) {
            warnings.push("option `output_return_period` applies only when `output_mode` is EveryN".into());
        }
        warnings
    }

    fn check_ranges(&self) -> Result<(), OptionError> {
        if let Some((&row, _)) = self.given.iter().find(|(row, value)| !row.key().domain.admits(value)) {
            return Err(row.key().refusal(&self.print(row)));
        }
        match self.whole(row!("numIOTiles")) {
            tiles if tiles == 0 || (tiles >= 32 && tiles.is_multiple_of(2)) => Ok(()),
            tiles => {
                let expected = "0, or an even number from 32 to 192".into();
                Err(OptionError::Value { key: "numIOTiles", value: tiles.to_string(), expected })
            }
        }
    }

    fn check_agreement(&self) -> Result<(), OptionError> {
        /// Rows of the form `"key", "other": |key's row, other's row| they agree, "cure";`.
        macro_rules! require {
            ($($key:literal, $other:literal: |$a:pat_param, $b:pat_param| $agree:expr, $cure:literal;)*) => {$(
                let ($a, $b) = (row!($key), row!($other));
                if !$agree {
                    let (value, other_value) = (self.print(row!($key)), self.print(row!($other)));
                    return Err(OptionError::Conflict { key: $key, value, other: $other, other_value, cure: $cure });
                }
            )*};
        }
        let (flag, whole) = (|row| self.flag(row), |row| self.whole(row));
        require! {
            "enableGradientAccumulation", "gradient_accumulation": |on, factor| flag(on) || whole(factor) == 1,
                "leave it unset";
            "enableReplicatedGraphs", "replication_factor": |on, factor| flag(on) || whole(factor) == 1,
                "leave it unset";
            "output_return_period", "device_iterations": |period, iterations|
                self.output_mode() != Some(OutputMode::EveryN) || whole(iterations).is_multiple_of(whole(period)),
                "give a period that divides the iterations";
            "input_group_size", "replication_factor": |size, replicas| whole(replicas).is_multiple_of(whole(size)),
                "give a size that divides the replicas";
            "globalReplicationFactor", "replication_factor": |all, _| self.is_as_derived(all),
                "give the replicas of one process times the number of processes";
            "globalReplicaOffset", "replication_factor": |offset, _| self.is_as_derived(offset),
                "give the replicas of one process times its rank";
            "distributed_process_id", "num_distributed_processes": |rank, _|
                (whole(rank) as usize) < self.processes(),
                "ranks count from 0 and stay below the number of processes";
            "globalReplicaOffset", "globalReplicationFactor": |_, _| self.process_id() < self.processes(),
                "replicas count from 0 and stay below their number";
            "enableDistributedReplicatedGraphs", "globalReplicationFactor": |on, _| flag(on) || self.processes() == 1,
                "leave it unset";
            "partialsTypeMatMuls", "matmulOptions": |ty, map|
                self.text(ty).zip(self.entry(map, "partialsType")).is_none_or(|(a, b)| a == b),
                "set only one of them";
            "firstDotOp", "finalDotOp": |first, end| whole(first) <= whole(end), "raise `finalDotOp`";
            "enableExplicitMainLoops", "useHostCopyOps": |loops, copies| !flag(loops) || flag(copies),
                "set `enableExplicitIR`";
            "aliasZeroCopy", "explicitRecomputation": |alias, explicit| !flag(alias) || flag(explicit),
                "set `enableExplicitIR`";
            "opxModifyChecking", "replication_factor": |on, replicas| !flag(on) || whole(replicas) == 1,
                "use one replica";
            "tensors_liveness", "serial_phases_execution": |liveness, serial| whole(liveness) < 2 || flag(serial),
                "only serial phases allow it";
            "enablePipelining", "execution_mode": |_, _| self.pipelining() != Some(true)
                || self.execution_mode().is_none_or(|mode| mode == ExecutionMode::Pipelined), "set only one of them";
            "virtualGraphMode", "execution_mode": |_, _| self.virtual_graph_mode() != Some(VirtualGraphMode::ExecutionPhases)
                || self.execution_mode().is_none_or(|mode| mode == ExecutionMode::Phased), "set only one of them";
            "virtualGraphMode", "num_ipus": |_, ipus| self.virtual_graph_mode() != Some(VirtualGraphMode::Off)
                || whole(ipus) == 1, "leave it unset, or use one IPU";
        }
        Ok(())
    }

    fn is_as_derived(&self, row: Row) -> bool {
        self.given.get(&row).is_none_or(|value| *value == self.initial(row))
    }

    fn check_support(&self, row: Row, value: &Value) -> Result<(), OptionError> {
        match row.key().support {
            Support::Sdk if *value != self.initial(row) => Err(OptionError::ClosedSdk { key: row.key().name }),
            _ => Ok(()),
        }
    }
}
