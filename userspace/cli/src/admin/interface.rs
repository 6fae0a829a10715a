//! What stands between an interface and native XDP, found without attaching anything.

use super::finding::Finding;
use minimalt_api::Status;
use minimalt_io::SetupError;
use minimalt_xdp::{
    AttachMode, Device, Feature, Link, Options, Preference, Program, is_dispatcher,
};

/// `running` is the daemon's status, which is empty if none runs.
pub fn findings(links: &[Link], name: &str, options: &Options, running: &Status) -> Vec<Finding> {
    let devices = match Device::under(links, name, options.attach) {
        Ok(devices) => devices,
        Err(SetupError { problem, fix, .. }) => return vec![Finding::obstacle(problem, fix)],
    };
    let mut found = Vec::new();
    for device in &devices {
        let report = running
            .interfaces
            .iter()
            .find(|report| report.device.as_ref() == Some(&device.link.name));
        // Version 0 of the daemon has only `xdp`.
        let only = running.xdp.as_ref().filter(|xdp| xdp.interface == name);
        let has_gate = report.or(only).is_some_and(|report| report.mode.is_some());
        let before = found.len();
        if !has_gate {
            found.extend(occupant(device, options));
            found.extend(obstacles(device, options));
        }
        found.extend(zero_copy(device, options));
        if let Some(reason) = report
            .and_then(|report| report.fallback_reason.as_ref())
            .filter(|_| found.len() == before)
        {
            let (problem, fix) = reason.split_once(" (fix: ").unwrap_or((reason, "see its log)"));
            let fix = fix.strip_suffix(')').unwrap_or(fix);
            found.push(Finding::warning(format!("the running daemon says: {problem}"), fix));
        }
        if let Some(above) = device.controller.as_ref().filter(|_| device.is_the_interface()) {
            found.push(Finding::warning(
                format!(
                    "{name} is a port of {}, so the gate sees only this port's share",
                    above.name
                ),
                format!("set interface = {:?}", above.name),
            ));
        }
    }
    found
}

/// Another program on the device, unless the gate can run beside it.
fn occupant(device: &Device, options: &Options) -> Option<Finding> {
    let (name, (id, mode)) =
        (&device.link.name, device.link.program.filter(|_| !device.inherits_program)?);
    let generic = if mode == AttachMode::Generic { "generic" } else { "" };
    let remove = format!("stop what attached it, or run `ip link set {name} xdp{generic} off`");
    let cannot_share = Program::load(1, 0).map(|mut gate| gate.load_shared(options.sharing).err());
    let fix = match cannot_share {
        Err(_) => format!("{remove}; as root, this tells whether the two can share"),
        Ok(Some(reason)) => {
            format!("{remove}. The two cannot share, since {}", reason.problem)
        }
        Ok(None) if !is_dispatcher(id) => {
            format!("attach it with xdp-loader, so that the two can share; or {remove}")
        }
        Ok(None) if mode != options.attach.unwrap_or(AttachMode::Native) => {
            format!("set xdp.mode = {:?}, as the other program has", mode.name())
        }
        Ok(None) => return None,
    };
    Some(Finding::obstacle(format!("{name} already has XDP program {id}"), fix))
}

fn obstacles(device: &Device, options: &Options) -> Vec<Finding> {
    let name = &device.link.name;
    let down = Finding::warning(format!("{name} is down"), format!("run `ip link set {name} up`"));
    let mut found = Vec::from_iter((!device.link.is_up).then_some(down));
    if options.attach == Some(AttachMode::Generic) {
        return found;
    }
    let outcome = if options.preference == Preference::Xdp { "generic XDP" } else { "UDP" };
    let finding = |SetupError { problem, fix, .. }| match options.attach {
        Some(_) => Finding::obstacle(problem, fix),
        None => Finding::warning(format!("{problem}; the daemon will use {outcome}"), fix),
    };
    found.extend(device.obstacles().into_iter().map(finding));
    found
}

fn zero_copy(device: &Device, options: &Options) -> Option<Finding> {
    let is_missing = device.driver.has(Feature::ZeroCopy) == Some(false);
    let problem = format!("the driver of {} has no zero-copy", device.link.name);
    (is_missing && options.zero_copy == Some(true))
        .then(|| Finding::obstacle(problem, "set xdp.zero_copy = \"auto\""))
}
