//! What a search on IPUs has found, and why.

use std::fmt;

use poptorch_compiler::{Options, Profile};

/// The runners-up that are kept.
const RUNNERS_UP: usize = 5;

/// One way to run a model on IPUs. It prints as one line.
#[derive(Clone, Debug)]
pub struct Plan {
    options: Options,
    rows: usize,
    summary: String,
    seconds: f64,
    fullness: f64,
}

impl Plan {
    /// The plan whose step is so many `runs` of what `profile` accounts for.
    pub(crate) fn new(options: Options, rows: usize, summary: String, profile: &Profile, runs: u64) -> Self {
        let fullness = profile.max_tile_bytes() as f64 / profile.target().bytes_per_tile as f64;
        Self { options, rows, summary, seconds: profile.seconds() * runs as f64, fullness }
    }

    /// The options that give it, on micro-batches of its [`rows`](Self::rows).
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The rows of a micro-batch.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// What was chosen, in a few words.
    pub fn summary(&self) -> &str {
        &self.summary
    }

    /// The estimated time of a weight update, or of inference on all of a step's rows.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// What its fullest tile needs, as a share of a tile's memory.
    pub fn fullness(&self) -> f64 {
        self.fullness
    }

    /// Whether every tile has room.
    pub fn fits(&self) -> bool {
        self.fullness <= 1.0
    }

    /// Whether it fits and is faster, or else comes closer to fitting. Of two alike, that with less to say wins.
    pub(crate) fn beats(&self, other: &Self) -> bool {
        let rank = |plan: &Self| (plan.fullness.max(1.0), plan.seconds, plan.summary.len());
        rank(self) < rank(other)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:9.3} ms {:6.1}% full  {}", 1e3 * self.seconds, 100.0 * self.fullness, self.summary)
    }
}

/// The result of a search on IPUs. It prints as the plan, the reasons for it and the runners-up.
#[derive(Clone, Debug)]
pub struct Found {
    best: Plan,
    profile: Profile,
    runners_up: Vec<Plan>,
    reasons: Vec<String>,
    tried: usize,
}

impl Found {
    /// `all` has each plan with whether it splits the layers evenly, and `profile` is that of the one at `best`.
    pub(crate) fn new(mut all: Vec<(bool, Plan)>, best: usize, profile: Profile) -> Self {
        let (tried, (is_even, best)) = (all.len(), all.remove(best));
        let key = |plan: &Plan| (plan.fullness.max(1.0), plan.seconds);
        all.sort_by(|a, b| key(&a.1).partial_cmp(&key(&b.1)).unwrap_or(std::cmp::Ordering::Equal));
        let ipus = best.options.num_ipus();
        let peers: Vec<_> = all.iter().filter(|(_, plan)| plan.options.num_ipus() == ipus).collect();
        let noun = if ipus == 1 { "IPU" } else { "IPUs" };
        let mut reasons = Vec::new();
        if best.fits() {
            let fewer = all.iter().map(|it| &it.1).filter(|plan| plan.options.num_ipus() < ipus);
            reasons.extend(fewer.take(1).map(|closest| {
                format!(
                    "Nothing fitted on fewer IPUs. The closest plan needs {} of a tile: {}.",
                    percent(closest.fullness),
                    closest.summary
                )
            }));
            let fitting = peers.iter().filter(|(_, plan)| plan.fits()).count();
            reasons.push(format!(
                "Of {} plans on {ipus} {noun}, {} fitted, and none of those is faster.",
                peers.len() + 1,
                fitting + 1
            ));
            let too_large = peers.iter().map(|it| &it.1).filter(|plan| plan.seconds < 0.99 * best.seconds);
            reasons.extend(too_large.take(1).map(|plan| {
                let (saved, full) = (percent(1.0 - plan.seconds / best.seconds), percent(plan.fullness));
                format!("One plan would save {saved} of the time, but needs {full} of a tile: {}.", plan.summary)
            }));
            reasons.extend(peers.iter().find(|(even, _)| *even && !is_even).map(|(_, even)| match even.fits() {
                true => format!("An even split of the layers takes {:.2} times as long.", even.seconds / best.seconds),
                false => format!("An even split of the layers needs {} of a tile.", percent(even.fullness)),
            }));
        } else {
            reasons.push(format!(
                "None of {tried} plans fits. This is the closest, and needs {} of a tile.",
                percent(best.fullness)
            ));
            reasons.extend(obstacle(&profile));
        }
        // Many plans differ in a setting that changes nothing.
        let mut runners_up: Vec<_> =
            peers.iter().map(|it| &it.1).filter(|plan| key(plan) != key(&best)).cloned().collect();
        runners_up.dedup_by_key(|plan| key(plan));
        runners_up.truncate(RUNNERS_UP);
        Self { best, profile, runners_up, reasons, tried }
    }

    /// The fastest plan that fits, or else the one that comes closest.
    pub fn best(&self) -> &Plan {
        &self.best
    }

    /// The accounts of the best plan.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// The next best few on as many IPUs.
    pub fn runners_up(&self) -> &[Plan] {
        &self.runners_up
    }

    /// Why the best plan won, or what is in its way, in sentences.
    pub fn reasons(&self) -> &[String] {
        &self.reasons
    }

    /// If nothing fits, what is in the way and what the search cannot try by itself.
    pub fn refusal(&self) -> Option<String> {
        let cure =
            "Allow more IPUs or tiles, unset any option that binds the search, or make the model or its inputs smaller";
        (!self.best.fits()).then(|| format!("nothing fits ({}). {} {cure}", self.best.summary, self.reasons.join(" ")))
    }

    /// The number of plans that were weighed.
    pub fn tried(&self) -> usize {
        self.tried
    }
}

impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}\n\nWhy", if self.best.fits() { "Plan" } else { "Closest plan" }, self.best)?;
        self.reasons.iter().try_for_each(|reason| write!(f, "\n  {reason}"))?;
        if !self.runners_up.is_empty() {
            f.write_str("\n\nRunners-up")?;
        }
        self.runners_up.iter().try_for_each(|plan| write!(f, "\n{plan}"))
    }
}

/// The largest tensor on the fullest tile at its peak, and what takes most of that tile.
fn obstacle(profile: &Profile) -> Option<String> {
    let share = |bytes: u64| percent(bytes as f64 / profile.target().bytes_per_tile as f64);
    let (tensors, tile) = (profile.worst_tile_tensors(), profile.worst_tile());
    let (tensor, (kind, held)) = (tensors.first()?, profile.tile_memory()[tile].kinds().max_by_key(|it| it.1)?);
    Some(format!(
        "In the way is \"{}\" {}, the largest tensor at the peak of tile {tile}, with {} of it; {} take {} in all.",
        tensor.name.escape_debug(),
        tensor.ty,
        share(tensor.worst_tile_bytes),
        kind.name(),
        share(held)
    ))
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
