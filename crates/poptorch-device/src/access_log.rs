//! A line for each thing that happens to a device, so that a test suite's use of IPUs can be traced.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::{Description, Environment};

const VARIABLE: &str = "POPART_LOG_DEVICE_ACCESS_IN_TESTS";

/// Appends a line if the environment names a log. A log that cannot be written costs only a warning.
pub(crate) fn record(environment: &Environment, event: &str, device: &Description, times: &[(&str, Duration)]) {
    let Some(path) = environment.path(VARIABLE) else { return };
    let line = line(SystemTime::now(), environment, event, device, times);
    // One write, so that the lines of several processes stay whole.
    let written = File::options().append(true).create(true).open(&path).and_then(|mut f| f.write_all(line.as_bytes()));
    if let Err(error) = written {
        tracing::warn!("cannot write the access log `{}`: {error}; change or unset {VARIABLE}", path.display());
    }
}

fn line(
    now: SystemTime,
    environment: &Environment,
    event: &str,
    device: &Description,
    times: &[(&str, Duration)],
) -> String {
    let ids: Vec<_> = device.child_ids().iter().map(usize::to_string).collect();
    let mut fields = vec![humantime::format_rfc3339_seconds(now.max(UNIX_EPOCH)).to_string()];
    fields.extend(test_name(environment).map(|name| format!("test:{}", name.replace(['\n', '\r'], " "))));
    fields.extend([format!("event:{event}"), format!("ipus:[{}]", ids.join(","))]);
    fields.extend(times.iter().map(|(key, time)| format!("{key}:{}", time.as_millis() as f64 / 1e3)));
    fields.extend(device.is_simulated().then(|| "simulated:true".into()));
    fields.join(", ") + "\n"
}

fn test_name(environment: &Environment) -> Option<String> {
    let name = environment.text("POPART_TEST_NAME")?;
    let Some(current) = environment.text("PYTEST_CURRENT_TEST") else { return Some(name) };
    // pytest writes `FILE::TEST (PHASE)`.
    let test = current.split_once("::").map_or(&*current, |(_, test)| test);
    Some(format!("{name}({})", test.rsplit_once(" (").map_or(test, |(test, _)| test)))
}

#[cfg(test)]
mod tests {
    use poptorch_program::ipu::IpuTarget;

    use super::*;

    #[test]
    fn a_line_has_the_time_in_utc_the_test_and_the_event() {
        let (name, pytest) = (("POPART_TEST_NAME", "suite"), ("PYTEST_CURRENT_TEST", "a/b.py::test_c[1 (x)] (call)"));
        let device = Description::hardware(5, vec![2, 3], IpuTarget::default());
        let now = UNIX_EPOCH + Duration::from_secs(1_000_000_000);
        for (variables, test) in [
            (vec![("TZ", "Asia/Tokyo")], ""),
            (vec![pytest], ""),
            (vec![name], ", test:suite"),
            (vec![name, pytest], ", test:suite(test_c[1 (x)])"),
        ] {
            let times = [("timeout", Duration::from_secs(2)), ("wait", Duration::from_millis(250))];
            assert_eq!(
                line(now, &Environment::fixed(variables), "try-attach-wait", &device, &times),
                format!("2001-09-09T01:46:40Z{test}, event:try-attach-wait, ipus:[2,3], timeout:2, wait:0.25\n")
            );
        }
    }
}
