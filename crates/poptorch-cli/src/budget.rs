//! `--max-memory`: how the CPU runs a step within so much.

use anyhow::Result;
use bytesize::ByteSize;
use poptorch_fit::{Fit, MemoryPlan};

use crate::data::Given;
use crate::report::Report;

/// What the process takes besides its tensors: code, stacks, and what compiling leaves with the allocator.
const RESERVE: u64 = 48 << 20;

/// The cheapest plan within `limit`, or else the smallest.
pub(crate) struct Budget {
    pub(crate) plan: MemoryPlan,
    limit: u64,
    /// The data and the reserve.
    besides: u64,
}

/// As `ulimit` and containers read it, `2G` is two gibibytes.
pub(crate) fn size(text: &str) -> Result<u64, &'static str> {
    let unit = if text.ends_with(['K', 'M', 'G', 'T', 'k', 'm', 'g', 't']) { "iB" } else { "" };
    let bytes = format!("{text}{unit}").parse::<ByteSize>().ok().map(|size| size.as_u64());
    bytes.filter(|&bytes| bytes > 0).ok_or("give a size such as 2G, 512M or 1.5GB")
}

impl Budget {
    pub(crate) fn search(fit: Fit, limit: u64, given: &Given) -> Result<Self> {
        let arrays = given.inputs.iter().map(|(_, array)| array).chain(&given.labels);
        let besides =
            RESERVE + arrays.filter_map(|array| array.rows.in_memory()).map(|it| it.bytes().len() as u64).sum::<u64>();
        Ok(Self { plan: fit.within(limit.saturating_sub(besides))?, limit, besides })
    }

    /// Why it cannot be kept to, if so.
    pub(crate) fn refusal(&self) -> Option<String> {
        let (limit, least, plan) = (ByteSize(self.limit), ByteSize(self.plan.peak_bytes + self.besides), &self.plan);
        (!plan.fits).then(|| {
            format!(
                "nothing fits in {limit}: the smallest plan, {plan}, needs {least}; raise --max-memory, or train \
                 fewer weights with --freeze, or keep less state with --optimizer sgd"
            )
        })
    }

    pub(crate) fn add_to(&self, report: &mut Report) {
        let [peak, plain] = [self.plan.peak_bytes, self.plan.plain_bytes].map(|bytes| bytes + self.besides);
        report.key("plan", self.plan.to_string()).row("plan", &self.plan);
        report.key("peak_bytes", peak).key("plain_bytes", plain).key("max_memory", self.limit);
        let [peak, limit, plain] = [peak, self.limit, plain].map(ByteSize);
        report.row("memory", format!("{peak} of {limit}; the plain run needs {plain}"));
    }
}
