//! `connections`, the log and the metrics.

use super::*;
use crate::stock::service;
use std::fs;

#[test]
fn connections_log_and_metrics_show_who_is_in_and_what_failed() {
    let lab = direct();
    let user = keygen(&lab, "ada.key");
    fs::write(lab.path("staff.keys"), format!("{user} Ada \x1b[2J\"L\"\n")).unwrap();
    let dead =
        [("tcp", "tcp:127.0.0.1:7"), ("unix", "unix:nothing.sock"), ("udp", "udp:127.0.0.1:7")];
    let services = dead.map(|(name, target)| service(name, target)).concat();
    let server = format!(
        "metrics = '127.0.0.1:9740'\ninterface = 'absent0'\nservice.staff = {{ to = 'unix:echo.sock', allow = 'file:staff.keys' }}\n{services}"
    );
    let mut pair =
        Pair::start(lab, Datapath::Udp, "user.ada = { key = 'ada.key', uids = 0 }", &server);
    pair.server
        .edit_config(|text| text.replace("datapath = 'udp'", ""))
        .and_then(|()| pair.server.restart())
        .unwrap();
    let (server, mut stream) = (&pair.server, pair.connect("staff user=ada", b""));
    expect_ok(&mut stream);
    check_still_echoes(&stream);

    let ([inward], [outward]) = (&connections(server)[..], &connections(&pair.client)[..]) else {
        panic!()
    };
    for (one, direction, label) in [(inward, "in", "Ada \x1b[2J\"L\""), (outward, "out", "ada")] {
        let texts = ["direction", "service", "user", "label", "path"]
            .map(|field| one[field].as_str().unwrap());
        assert_eq!(texts, [direction, "staff", &user, label, "direct"]);
        assert_eq!([&one["bytes_sent"], &one["bytes_received"]], [5, 5]);
    }
    assert_eq!(
        (&inward["session"], &outward["peer"]),
        (&outward["session"], &"10.77.0.1:7400".into())
    );
    let table = output(&mut server.cli(&["connections"])).unwrap();
    assert!(
        table.contains(&user) && table.contains("Ada") && table.contains("10.78.0.2"),
        "{table}"
    );
    expect_log(server, &["admitted", "service=staff", &user, "Ada"]);
    assert!(!table.contains('\x1b') && !server.process.log().contains('\x1b'));

    for name in ["staff", "made-up", "tcp", "unix"] {
        assert!(read_line(&mut pair.connect(name, b"")).starts_with("ERR"));
    }
    read_rest(pair.connect("udp mode=framed datagrams=yes", &frame(3, 0, b"hello")));
    expect_log(server, &["refused", "service=staff"]);
    for (name, cause) in [
        ("tcp", "tcp:127.0.0.1:7: Connection refused"),
        ("unix", "nothing.sock: No such file"),
        ("udp", "udp:127.0.0.1:7"),
    ] {
        expect_log(
            server,
            &["the backend failed", &format!("service={name}"), cause, "peer=10.78.0.2"],
        );
    }
    let metrics = pair.lab.server.run("curl -sf 127.0.0.1:9740/metrics").unwrap();
    for line in [
        r#"minimalt_service_connections{service="staff"} 1"#,
        r#"minimalt_service_refused_total{service="staff"} 1"#,
        r#"minimalt_service_refused_total{service="(unknown)"} 1"#,
        r#"minimalt_service_received_bytes_total{service="staff"} 5"#,
        r#"minimalt_service_admitted_total{service="echo"} 0"#,
        r#"minimalt_service_backend_failures_total{service="tcp"} 1"#,
        r#"minimalt_gate_fallback{interface="absent0"} 1"#,
    ] {
        assert!(metrics.lines().any(|own| own == line), "no {line} in {metrics}");
    }
    assert!(!metrics.contains("made-up"));

    // A flood of refusals is cut short, and hides no other line.
    (0..1000).for_each(|_| _ = read_line(&mut pair.connect("made-up", b"")));
    read_line(&mut pair.connect("unix", b""));
    expect_log(server, &["left lines out"]);
    wait_for("the failure", || server.process.log().matches("nothing.sock: No").count() == 2)
        .unwrap();
    assert!(server.process.log().matches("made-up").count() < 1000);
}

#[test]
fn serve_gives_the_daemon_its_labels() {
    let lab = direct();
    let user = keygen(&lab, "ada.key");
    fs::write(lab.path("staff.keys"), format!("{user} Ada Lovelace\n")).unwrap();
    let pair = Pair::start(lab, Datapath::Udp, "user.ada = { key = 'ada.key', uids = 0 }", "");
    let [to, allow] = [("unix", "echo.sock"), ("file", "staff.keys")]
        .map(|(kind, name)| format!("{kind}:{}", pair.lab.path(name).display()));
    let _serve = pair
        .server
        .background(&["serve", "app", "--to", &to, "--allow", &allow], "serving")
        .unwrap();
    let mut stream = pair.connect("app user=ada", b"");
    expect_ok(&mut stream);
    wait_for("the label", || connections(&pair.server)[0]["label"] == "Ada Lovelace").unwrap();
}
