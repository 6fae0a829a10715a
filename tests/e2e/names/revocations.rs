//! `ca revoke`, and the lists that directories hand out.

use super::*;
use minimalt_directory::{Date, RevocationList};
use minimalt_lab::Signal;
use minimalt_proto::Identity;
use minimalt_runtime::{Allow, Endpoint, Trust, keyfile};
use std::io::Read;
use std::os::unix::net::UnixStream;

const LIST: &str = "revocations = 'ca/revocations'\n";
const USERS: &str =
    "user.ada = { key = 'ada.key', uids = 0 }\nuser.bob = { key = 'bob.key', uids = 0 }\n";

fn open(client: &Daemon, host: &str, user: &str) -> UnixStream {
    let mut stream = client.api(format!("CONNECT {host} echo user={user}\n")).unwrap();
    expect_ok(&mut stream);
    stream
}

fn wait_for_list(daemon: &Daemon, number: u64) {
    wait_for("the list", || daemon.status()["names"]["revocations"][0]["number"] == number)
        .unwrap();
}

#[test]
fn one_revocation_ends_a_user_everywhere_and_is_never_forgotten() {
    let world = World::new(direct());
    let (ada, _) = (world.key("ada"), world.key("bob"));
    let mut directory = world.directory(0, &format!("{NO_DNS}{LIST}"));
    let _second = world.directory(1, &format!("{NO_DNS}{}", world.using(&[0])));
    let mut web =
        world.host("web", 7401, &format!("metrics = '127.0.0.1:9740'\n{}", world.using(&[0])));
    // It has only the second directory, and no `trust`.
    let mut far = world.host("far", 7402, &world.using(&[1]));
    far.edit_config(|text| text.replace(TRUST, "")).and_then(|()| far.restart()).unwrap();
    let mut down = world.host("down", 7403, &world.using(&[0]));
    // The user's own daemon need not cooperate.
    let client = Daemon::client(&world.lab, BINARY, USERS).unwrap();
    let hosts = [(&web, 7401), (&far, 7402), (&down, 7403)]
        .map(|(host, port)| format!("{}@{SERVER}:{port}", host.key));
    let (ended, kept) =
        ([0, 1].map(|index| open(&client, &hosts[index], "ada")), open(&client, &hosts[0], "bob"));
    let is_refused = |host: &str| {
        answer_to(&client, &format!("CONNECT {host} echo user=ada")).contains("revoked")
    };
    down.process.signal(Signal::SIGTERM);
    down.process.wait().unwrap();

    world.run(&["ca", "revoke", "ca", &world.key("unused")]);
    let older = world.read("ca/revocations");
    assert!(world.run(&["ca", "revoke", "ca", &ada.to_uppercase()]).contains("list 2"));
    assert!(world.run(&["ca", "revoke", "ca", &ada]).contains("already"));
    for mut stream in ended {
        assert!(
            !stream
                .read(&mut [0])
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        );
    }
    down.restart().unwrap();
    assert!(hosts.iter().rev().all(|host| is_refused(host)));
    check_still_echoes(&kept);
    let metrics = world.lab.server.run("curl -sf 127.0.0.1:9740/metrics").unwrap();
    for name in [
        "revocations_age_seconds{",
        "revocations_checked_age_seconds ",
        "registered 1",
        "certificate_expiry_seconds ",
    ] {
        assert!(metrics.contains(&format!("\nminimalt_{name}")), "no {name} in {metrics}");
    }

    // A directory that has lost its state and been given an old list changes nothing.
    world.write("ca/revocations", &older);
    wait_for("a complaint", || directory.process.log().contains("it is number 1")).unwrap();
    wait_for("the list to be stored", || {
        fs::read_dir(world.lab.path("web.state/revocations")).is_ok()
    })
    .unwrap();
    directory.process.kill();
    fs::remove_dir_all(world.lab.path("directory0.state")).unwrap();
    directory.restart().and_then(|()| web.restart()).unwrap();
    wait_for_list(&directory, 1);
    wait_for("the directory", || web.status()["names"]["directories"][0]["problem"].is_null())
        .unwrap();
    client.reload().unwrap();
    wait_for("a refusal", || is_refused(&hosts[0])).unwrap();
    assert_eq!(web.count("names/revocations/0/number"), 2);

    // Nor does a later list that grew from the old one, even across a restart.
    for label in ["second", "third"] {
        world.run(&["ca", "revoke", "ca", &world.key(label)]);
    }
    wait_for_list(&directory, 3);
    for _ in 0..2 {
        web.restart().unwrap();
        wait_for("the lost key", || {
            web.status()["names"]["revocations_problem"].to_string().contains(&ada)
        })
        .unwrap();
        wait_for("a refusal", || is_refused(&hosts[0])).unwrap();
    }
    world.run(&["ca", "revoke", "ca", &ada]);
    wait_for_list(&directory, 4);
    web.restart().unwrap();
    wait_for_list(&web, 4);
    wait_for("all to be well", || web.status()["names"]["revocations_problem"].is_null()).unwrap();
}

#[tokio::test]
async fn long_list_reaches_clients_and_libraries_and_ends_a_host() {
    let world = World::new(direct());
    let (ada, _) = (world.key("ada"), world.key("bob"));
    let mut directory = world.directory(0, &format!("{NO_DNS}{LIST}"));
    let (web, client) =
        (world.host("web", 7401, &world.using(&[0])), world.client(&world.using(&[0])));
    let caller = Daemon::start(&world.lab, &world.lab.client, BINARY, "caller", USERS).unwrap();
    world.lab.client.join();
    let mut trust = Trust::default();
    trust.add_authorities(&world.read("ca/ca.pem")).unwrap();
    let app = Endpoint::builder().key(keyfile::generate()).trust(trust);
    let app = app
        .directory(format!("{}@{SERVER}:{DIRECTORY_PORT}", directory.key))
        .bind_client()
        .unwrap();
    let listener = app.listen("app", Allow::AnyKey).unwrap();
    let _calling =
        caller.api(format!("CONNECT {} app user=ada\n", app.address().unwrap())).unwrap();
    let (mut accepted, _) = listener.accept().await.unwrap();
    wait_until_registered(&directory, 1);
    directory.take_over().unwrap();
    assert_eq!(directory.count("names/directory/registered"), 1);
    let mut to_web = client.api(format!("CONNECT {WEB} echo\n")).unwrap();
    expect_ok(&mut to_web);

    let ca = keyfile::read(&world.lab.path("ca/ca.key")).unwrap();
    let keys = (0..2000).map(|_| Identity(minimalt_sodium::random())).chain([ada.parse().unwrap()]);
    let text = RevocationList::sign(&ca, 1, Date::now(), keys.collect()).unwrap().to_text();
    world.write(
        "ca/revocations",
        format!("\u{feff}# ours\r\n\r\n{}", text.to_uppercase().replace('\n', "\r\n")),
    );
    world.run(&["ca", "revoke", "ca", &web.key]);
    let ended = tokio::time::timeout(minimalt_lab::PATIENCE, accepted.receiver.receive()).await;
    assert!(ended.unwrap().is_err());
    wait_for_list(&client, 2);
    read_rest(to_web);
    assert!(
        answer_to(&client, &format!("CONNECT {}@{SERVER}:7401 echo", web.key)).contains("revoked")
    );
    assert_eq!(directory.count("names/directory/registered"), 0);

    world.write(
        "ca/revocations",
        world.read("ca/revocations").replace(&format!("revoked {ada}\n"), ""),
    );
    expect_error(&mut world.command(&["ca", "revoke", "ca", &ada]), &["signature does not hold"]);
    expect_error(
        &mut world.command(&["check", "--config", "directory0.toml"]),
        &["problems found"],
    );
    wait_for("a complaint", || directory.status()["names"]["revocations_problem"].is_string())
        .unwrap();
    assert_eq!(directory.count("names/revocations/0/keys"), 2002);
}
