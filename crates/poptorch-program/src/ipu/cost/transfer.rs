//! Moving bytes between tiles, between IPUs and to the host.

use crate::ipu::IpuTarget;

/// The flight of a word between two tiles. With the sync it makes up the 133 ns that the smallest transfer takes.
const EXCHANGE_LATENCY_CYCLES: u64 = 62;

/// What one tile sends and receives in one exchange.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Traffic {
    /// The distinct bytes that it sends: what goes to several tiles is sent once.
    pub sent_bytes: u64,
    /// The bytes that it receives.
    pub received_bytes: u64,
    /// Those of the received bytes that its neighbour, `tile ^ 1`, receives too.
    pub paired_bytes: u64,
    /// The pieces in which it sends.
    pub sent_messages: u64,
    /// The pieces in which it receives: one for each operand and sender.
    pub received_messages: u64,
}

/// The time that one tile spends in an exchange, without the sync before it. It sends and receives at once.
pub fn exchange_cycles(target: &IpuTarget, traffic: &Traffic) -> u64 {
    if traffic.sent_bytes == 0 && traffic.received_bytes == 0 {
        return 0;
    }
    // Two neighbours share a bus, and may use both halves of it for data that they both want.
    let received = traffic.received_bytes - traffic.paired_bytes.min(traffic.received_bytes) / 2;
    let time = |bytes: u64, messages: u64| {
        let pauses = messages.saturating_sub(1).saturating_mul(target.message_cycles);
        bytes.div_ceil(target.exchange_bytes_per_cycle as u64).saturating_add(pauses)
    };
    let sending = time(traffic.sent_bytes, traffic.sent_messages);
    sending.max(time(received, traffic.received_messages)).saturating_add(EXCHANGE_LATENCY_CYCLES)
}

/// The time of one transfer to or from the host.
pub fn host_cycles(target: &IpuTarget, bytes: u64) -> u64 {
    stream_cycles(target, bytes, target.host_latency_ns, target.host_bytes_per_second)
}

/// The time of one transfer to or from memory off chip, which is taken to have the host's latency.
pub fn off_chip_cycles(target: &IpuTarget, bytes: u64) -> u64 {
    stream_cycles(target, bytes, target.host_latency_ns, target.off_chip_bytes_per_second)
}

/// The time of one transfer between two IPUs, with the sync that it needs.
pub fn link_cycles(target: &IpuTarget, bytes: u64) -> u64 {
    stream_cycles(target, bytes, target.link_latency_ns, target.link_bytes_per_second)
}

fn stream_cycles(target: &IpuTarget, bytes: u64, latency_ns: u64, bytes_per_second: u64) -> u64 {
    if bytes == 0 {
        return 0;
    }
    let cycles = |count: u64, rate: u64| (u128::from(count) * u128::from(target.clock_hz)).div_ceil(rate.max(1).into());
    u64::try_from(cycles(latency_ns, 1_000_000_000) + cycles(bytes, bytes_per_second)).unwrap_or(u64::MAX)
}
