//! Keys and configuration, as people really save them and get them wrong.

use crate::support::*;
use minimalt_lab::{Daemon, Lab, output};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

fn minimalt(lab: &Lab, arguments: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.current_dir(lab.path("")).args(arguments);
    command
}

fn variants(text: &str) -> [String; 6] {
    [
        text.replace('\n', "\r\n"),
        text.replace('\n', "\r"),
        format!("\u{feff}{text}"),
        format!("\n\n{}\n", text.replace('\n', "  \n\n")),
        text.trim_end().into(),
        format!("# a note\n{text}"),
    ]
}

#[test]
fn keygen_writes_a_private_file_and_never_overwrites() {
    let lab = Lab::loopback().unwrap();
    let public = keygen(&lab, "a.key");
    let secret = fs::read(lab.path("a.key")).unwrap();
    assert!(
        public.len() == 52 && public.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'2'..=b'7'))
    );
    assert_eq!(fs::metadata(lab.path("a.key")).unwrap().permissions().mode() & 0o777, 0o600);
    expect_error(&mut minimalt(&lab, &["keygen", "a.key"]), &["never overwritten"]);
    assert_eq!(fs::read(lab.path("a.key")).unwrap(), secret);
}

#[test]
fn key_file_reads_the_same_however_it_was_saved() {
    let lab = Lab::loopback().unwrap();
    // The first test vector of RFC 8032, which also pins the file's format.
    let secret = "minimalt-secret-key-v0 tvq3dhpp7vngbouejl2jf3bmyrcetrljpmzgsglqhowaghfop5qa\n";
    for text in variants(secret).into_iter().chain([secret.into(), secret.to_uppercase()]) {
        fs::write(lab.path("a.key"), &text).unwrap();
        let public = output(&mut minimalt(&lab, &["pubkey", "a.key"])).unwrap();
        assert_eq!(public, "25njqamcweflpvkl73j4szahhihoc4xt3ktcgjnpaingr5yhkena\n", "{text:?}");
    }
}

#[test]
fn wrong_key_file_gets_a_message_that_names_the_cause() {
    let lab = Lab::loopback().unwrap();
    let public = keygen(&lab, "good.key");
    let secret = fs::read_to_string(lab.path("good.key")).unwrap();
    let utf16: Vec<u8> =
        format!("\u{feff}{secret}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (contents, cause) in [
        (public.into_bytes(), "it holds a public key"),
        (Vec::new(), "it is empty"),
        (secret[..60].into(), "cut short"),
        (secret.replace("-v0", "-v1").into(), "a newer minimalt"),
        (secret.repeat(2).into(), "exactly one key"),
        (b"-----BEGIN PRIVATE KEY-----\n".into(), "does not start with minimalt-secret-key-v0"),
        (utf16, "UTF-16"),
        (vec![b'a'; 5000], "larger than the limit"),
    ] {
        fs::write(lab.path("bad.key"), contents).unwrap();
        let message =
            expect_error(&mut minimalt(&lab, &["pubkey", "bad.key"]), &["bad.key", cause]);
        assert!(!message.contains(&secret[30..50]));
    }
    expect_error(&mut minimalt(&lab, &["pubkey", "absent.key"]), &["cannot open absent.key"]);
}

#[test]
fn bad_configuration_gets_a_message_that_names_the_cause() {
    let lab = Lab::loopback().unwrap();
    let public = keygen(&lab, "a.key");
    let secret = fs::read_to_string(lab.path("a.key")).unwrap().trim().to_owned();
    fs::copy(lab.path("a.key"), lab.path("open.key")).unwrap();
    fs::set_permissions(lab.path("open.key"), Permissions::from_mode(0o644)).unwrap();
    fs::write(lab.path("staff.keys"), format!("{public} ann\n\nshort bob\n")).unwrap();
    let service = |rest: &str| format!("key = 'a.key'\n[service.web]\n{rest}");
    for (config, cause) in [
        ("\n\nlisen = '127.0.0.1:1'".into(), "line 3: unknown field `lisen`"),
        ("[puzzle]\nmode = 'often'".into(), "line 2: \"often\" is not one of: auto, always, never"),
        ("listen = '7400'".into(), "line 1: invalid socket address"),
        ("rekey_interval = 'soon'".into(), "line 1: invalid value"),
        ("rekey_interval = '0s'".into(), "`rekey_interval` must be from 1s to 1day"),
        ("format = 1".into(), "reads format 0"),
        ("versions = [2]".into(), "`versions` lists 0, 1 or both"),
        ("datapath = 'xdp'".into(), "needs an interface"),
        ("key = 'open.key'".into(), "chmod 600"),
        (format!("key = '{public}'"), "the name of a key file"),
        (format!("key = '{secret}'"), "the name of a key file"),
        (secret.clone(), "this is a secret key"),
        ("[service.web]\nallow = ['anyone']".into(), "needs a key to serve"),
        (service("to = 'tcp:127.0.0.1:80'"), "missing field `allow`"),
        (
            service("to = '127.0.0.1:80'\nallow = ['anyone']"),
            "line 3: \"127.0.0.1:80\" is not tcp:",
        ),
        (service("allow = []"), "`allow` is empty"),
        (service(&format!("allow = ['{secret}']")), "this is a secret key"),
        (service("allow = ['file:a.key']"), "a.key line 1: this is a secret key"),
        (
            service("allow = ['file:staff.keys']"),
            "staff.keys line 3: a public key has 52 characters",
        ),
        (
            format!("[host.vm]\naddress = '{public}@127.0.0.1:1'\nuser = 'ann'"),
            "[host.vm]: there is no [user.ann]",
        ),
    ] {
        fs::write(lab.path("bad.toml"), &config).unwrap();
        let mut daemon =
            minimalt(&lab, &["daemon", "--config", "bad.toml", "--socket", "never.sock"]);
        assert!(
            !expect_error(&mut daemon, &["bad.toml", cause]).contains(&secret[30..]),
            "{config}"
        );
    }
}

#[test]
fn configuration_and_key_lists_read_the_same_however_they_were_saved() {
    let lab = Lab::loopback().unwrap();
    let (key, user) = (keygen(&lab, "a.key"), keygen(&lab, "user.key"));
    let _echo = minimalt_lab::Echo::start(lab.path("echo.sock")).unwrap();
    let config = format!(
        "socket = 'd.sock'\nkey = 'a.key'\nlisten = '127.0.0.1:0'\ndatapath = 'UDP'\n\
         [service.Echo]\nto = 'unix:echo.sock'\nallow = ['file:staff.keys']\n[user.Me]\nkey = 'user.key'\nuids = [{}]\n",
        nix::unistd::getuid()
    );
    let mut daemon =
        Daemon::start(&lab, &lab.server, BINARY, "d", "listen = '127.0.0.1:0'").unwrap();
    for (config, keys) in variants(&config)
        .into_iter()
        .zip(variants(&format!("{}\tAnn Smith\n", user.to_uppercase())))
    {
        fs::write(lab.path("d.toml"), config)
            .and_then(|()| fs::write(lab.path("staff.keys"), keys))
            .unwrap();
        daemon.restart().unwrap();
        check_echo(
            &daemon,
            &format!("{key}@{}", daemon.status()["listen"].as_str().unwrap()),
            "user=me",
        );
    }
    expect_log(&daemon, &["label=\"Ann Smith\""]);
}

#[test]
fn what_people_type_works_or_the_error_shows_the_form() {
    let lab = Lab::loopback().unwrap();
    keygen(&lab, "a.key");
    output(&mut minimalt(&lab, &["ca", "init", "ca"])).unwrap();
    let root = fs::read_to_string(lab.path("ca/ca.pem")).unwrap();
    fs::write(lab.path("joined.pem"), format!("{}\u{feff}{root}", root.trim_end())).unwrap();
    fs::write(lab.path("ca.der"), [0x30, 0x82, 1, 0]).unwrap();
    fs::copy(lab.path("a.key"), lab.path("ca/credential")).unwrap();
    fs::set_permissions(lab.path("ca/credential"), Permissions::from_mode(0o440)).unwrap();
    for (config, form) in [
        ("listen = ':0'\nmetrics = 'localhost:9740'", None),
        ("admin_uids = 'root'\nversions = 0\ndns.resolvers = '127.0.0.1'", None),
        ("metrics = 'localhost'", None),
        ("run_as = 65534\nsocket_group = 0", None),
        ("trust = 'joined.pem'", None),
        ("trust = '~/ca.pem'", None),
        ("user.a = { key = 'ca/credential', uids = [0, 'root'] }", None),
        (
            "key = 'a.key'\nlisten = ':0'\nservice.a = { to = 'tcp://127.0.0.1:22/', allow = 'anyone' }",
            None,
        ),
        ("trust = 'ca.der'", Some("openssl x509 -inform der")),
        ("admin_uids = 'no such'", Some("such as 1000")),
        ("listen = 7400", Some("such as \":7400\"")),
        ("listen = [':7400']", Some("one address")),
        ("metrics = 9740", Some("such as \":9740\"")),
        ("revoked = ['a', 'b']", Some("one file")),
        ("[service.a]\nto = 22", Some("such as \"tcp:127.0.0.1:22\"")),
        ("[service.a]\nto = 'tcp://localhost'", Some("\"localhost\" is not ADDRESS:PORT")),
        ("advertise = 'vm test'", Some("such as \"192.0.2.7:7400\"")),
        ("key = 'a.key'\nlisten = ':0'\nadvertise = 'Localhost'\nlisten_tcp = ':0'", None),
        ("key = 'a.key'\nlisten = ':0'\nroles = 'Relay'\nrelay_allow = 'any-key'", None),
        ("key = 'a.key'\nroles = 'relay'", Some("in `relay_allow`")),
        ("relay_allow = 'any-key'", Some("needs \"relay\" in `roles`")),
        ("[service.a]\nallow = 'anyone'\nlisten_tcp = ':7400'", Some("above the first [table]")),
        ("relay_ports = 20000", Some("such as \"20000-29999\"")),
        ("relay_ports = '30000-20000'", Some("such as \"20000-29999\"")),
        ("relay = '192.0.2.7:7400'", Some("KEY@ADDRESS:PORT")),
        ("listen_tcp = ':7400'", Some("needs `key`")),
        ("peer_timeout = 30", Some("such as \"30s\"")),
        ("peer_timeout = '30S'", Some("lower case")),
        ("[service.web.example]\nallow = 'anyone'", Some("[service.\"web.example\"]")),
    ] {
        fs::write(lab.path("typed.toml"), format!("socket = 'none.sock'\n{config}")).unwrap();
        let mut check = minimalt(&lab, &["check", "--config", "typed.toml"]);
        check.env("HOME", lab.path("ca")).env("CREDENTIALS_DIRECTORY", lab.path("ca"));
        match form {
            Some(form) => drop(expect_error(&mut check, &[form])),
            None => drop(output(&mut check).unwrap()),
        }
    }
}

#[test]
fn openssls_default_self_signed_certificate_is_refused_with_the_option_that_mends_it() {
    let lab = Lab::loopback().unwrap();
    let (key, mend) = (keygen(&lab, "a.key"), "-addext basicConstraints=critical,CA:FALSE");
    for option in ["", mend] {
        let line = format!(
            "req -x509 -newkey ed25519 -nodes -keyout k.pem -out c.pem -subj /CN=a -addext subjectAltName=DNS:web.test {option}"
        );
        output(Command::new("openssl").current_dir(lab.path("")).args(line.split_whitespace()))
            .unwrap();
        let mut cert = minimalt(&lab, &["cert", &key, "--chain", "c.pem", "--leaf-key", "k.pem"]);
        drop(if option.is_empty() {
            expect_error(&mut cert, &[mend])
        } else {
            output(&mut cert).unwrap()
        });
    }
}
