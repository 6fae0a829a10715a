use super::*;
use minimalt_directory::authority::{self, DAY};
use minimalt_directory::{Certificate, Date, SERVICE, ServiceRecord};
use minimalt_lab::PORT;
use minimalt_runtime::keyfile;
use std::io::Write;

const REQUEST_HOST: u16 = 6;
const REQUEST_CERT: u16 = 1;
const GIVE_CERT: u16 = 2;
const FAILED: u16 = 5;
const REQUEST_REVOCATIONS: u16 = 8;

fn ask(
    client: &Daemon,
    directory: &Daemon,
    options: &str,
    function: u16,
    payload: &[u8],
) -> (u16, Vec<u8>) {
    let line = format!(
        "CONNECT {}@{SERVER}:{DIRECTORY_PORT} {SERVICE} mode=framed {options}\n",
        directory.key
    );
    let mut stream =
        client.api([line.into(), frame(0, function, payload), frame(1, 0, b"")].concat()).unwrap();
    expect_ok(&mut stream);
    let (_, function, payload) = read_frame(&mut stream);
    (function, payload)
}

/// A record that `label`'s key signs, whatever the certificate says.
fn forge(world: &World, label: &str, certificate: &Certificate) -> Vec<u8> {
    use minimalt_proto::{HostKeys, Time, wire::boxing::Version};
    let (key, span) = (
        keyfile::read(&world.lab.path(&format!("{label}.key"))).unwrap(),
        std::time::Duration::from_secs(300),
    );
    let keys = HostKeys::new(
        key.clone(),
        &Version::ALL,
        span,
        minimalt_sodium::Secret::random(),
        Time::ZERO,
        span,
    );
    ServiceRecord::sign(
        certificate,
        keys.signed_record(),
        &minimalt_proto::Target::new(certificate.identity, vec![(SERVER, PORT).into()]),
        &key,
    )
}

fn certificate(world: &World, ca: &str, name: &str, label: &str, from: Date) -> Certificate {
    let ca = keyfile::read(&world.lab.path(&format!("{ca}/ca.key"))).unwrap();
    authority::sign(
        &ca,
        name.parse().unwrap(),
        world.key(label).parse().unwrap(),
        from,
        Date(from.0 + DAY),
    )
    .unwrap()
}

/// It answers as a directory of the first release does, which knows only the second question.
fn answer_with(liar: &Daemon, record: &[u8]) {
    let unknown = frame(0, FAILED, minimalt_directory::UNKNOWN_QUESTION.as_bytes());
    for (question, answer) in
        [(REQUEST_HOST, unknown.clone()), (REQUEST_CERT, frame(0, GIVE_CERT, record))]
    {
        loop {
            let mut call = liar.api(format!("ACCEPT {SERVICE} mode=framed\n")).unwrap();
            expect_ok(&mut call);
            let asked = read_frame(&mut call).1;
            assert!([question, REQUEST_REVOCATIONS].contains(&asked), "{asked}");
            let reply = if asked == question { &answer } else { &unknown };
            call.write_all(&[&reply[..], &frame(1, 0, b"")].concat()).unwrap();
            read_rest(call);
            if asked == question {
                break;
            }
        }
    }
}

#[test]
fn client_checks_whatever_a_directory_says() {
    let world = World::new(direct());
    world.run(&["ca", "init", "other"]);
    let liar = world.keyed(&world.lab.server, "directory0", DIRECTORY_PORT, "");
    let mut offer = liar.api(format!("LISTEN {SERVICE} allow=anyone\n")).unwrap();
    expect_ok(&mut offer);
    let _host = world.keyed(&world.lab.server, "web", PORT, &world.echo.config());
    world.write("revoked.keys", format!("{} stolen\n", world.key("thief")));
    let client = world.client(&format!("{}revoked = 'revoked.keys'", world.using(&[0])));

    let (now, long_ago) = (Date::now(), Date(Date::now().0 - 3 * DAY));
    let honest = |name| certificate(&world, "ca", name, "web", now);
    let mut renamed = honest("mine.example.org");
    renamed.name = "b.example.org".parse().unwrap();
    let mut altered = forge(&world, "web", &honest("d.example.org"));
    *altered.iter_mut().nth_back(65).unwrap() ^= 1;
    let (expiry, year) = (Date(long_ago.0 + DAY).to_string(), &now.to_string()[..3]);
    let cases: [(&str, Vec<u8>, &[&str]); 7] = [
        (
            "a",
            forge(&world, "web", &certificate(&world, "other", "a.example.org", "web", now)),
            &["not from a trusted CA"],
        ),
        ("b", forge(&world, "web", &renamed), &["not valid for that name"]),
        (
            "c",
            forge(&world, "web", &certificate(&world, "ca", "c.example.org", "web", long_ago)),
            &["expired at", &expiry, &format!("time here is {year}")],
        ),
        ("d", altered, &["altered"]),
        ("e", forge(&world, "web", &honest("else.example.org")), &["is that of else.example.org"]),
        ("f", forge(&world, "thief", &honest("f.example.org")), &["altered"]),
        (
            "g",
            forge(&world, "thief", &certificate(&world, "ca", "g.example.org", "thief", now)),
            &["is revoked"],
        ),
    ];
    for (label, record, parts) in cases {
        let name = format!("{label}.example.org");
        std::thread::scope(|scope| {
            scope.spawn(|| answer_with(&liar, &record));
            expect_error(
                &mut client.cli(&["connect", &name, "echo"]),
                &[&["untrusted", &name], parts].concat(),
            );
        });
    }
    assert_eq!(world.echo.callers(), 0);

    // Its ephemeral key is false and long expired, so the client asks the host itself.
    let sound = forge(&world, "web", &honest(WEB));
    std::thread::scope(|scope| {
        scope.spawn(|| answer_with(&liar, &sound));
        check_echo(&client, WEB, "");
    });
}

#[test]
fn nobody_registers_the_name_of_another() {
    let world = World::new(direct());
    world.run(&["ca", "init", "other"]);
    let (directory, using) = (world.directory(0, NO_DNS), world.using(&[0]));
    let (_web, _) = (world.host("web", PORT, &using), world.key("evil"));
    let client = world.client(&format!("{using}[user.evil]\nkey = 'evil.key'\nuids = [0]"));
    wait_until_registered(&directory, 1);
    let (_, real) = ask(&client, &directory, "", REQUEST_CERT, WEB.as_bytes());
    let mut renamed = certificate(&world, "ca", "evil.example.org", "evil", Date::now());
    renamed.name = WEB.parse().unwrap();
    let self_made = certificate(&world, "other", WEB, "evil", Date::now());
    for (options, record, why) in [
        ("", real.clone(), "only the key that is certified"),
        ("user=evil", real.clone(), "only the key that is certified"),
        ("user=evil", forge(&world, "evil", &renamed), "not valid for that name"),
        ("user=evil", forge(&world, "evil", &self_made), "not from a trusted CA"),
        ("user=evil", random_bytes(500), "record"),
    ] {
        let (function, reason) = ask(&client, &directory, options, GIVE_CERT, &record);
        assert!(
            function == FAILED && contains(&reason, why.as_bytes()),
            "{}",
            String::from_utf8_lossy(&reason)
        );
    }
    assert_eq!(ask(&client, &directory, "", 77, b"?").0, FAILED);
    let line =
        format!("CONNECT {}@{SERVER}:{DIRECTORY_PORT} {SERVICE} mode=framed\n", directory.key);
    let mut oversize =
        client.api([line.into(), frame(0, GIVE_CERT, &[0; 20_000])].concat()).unwrap();
    let verdict = read_line(&mut oversize);
    assert!(verdict.starts_with("ERR") || read_frame(&mut oversize).0 == 2, "{verdict}");
    assert_eq!(ask(&client, &directory, "", REQUEST_CERT, WEB.as_bytes()).1, real);

    world.write("rogue.cert", world.run(&["ca", "sign", "other", WEB, &world.key("rogue")]));
    let rogue = world.host("rogue", PORT + 1, &using);
    wait_for("the refusal", || rogue.process.log().contains("refuses this host's record")).unwrap();
    assert!(output(&mut rogue.cli(&["status"])).unwrap().contains("not from a trusted CA"));
}

#[test]
fn revoking_a_host_or_its_ca_ends_live_connections_and_empties_caches() {
    let world = World::new(direct());
    world.write("revoked.keys", "");
    let revoked = "revoked = 'revoked.keys'\n";
    let (directory, using) = (world.directory(0, &format!("{revoked}{NO_DNS}")), world.using(&[0]));
    let (web, mail) = (
        world.host("web", PORT, &using),
        world.host("mail", PORT + 1, &format!("{using}ephemeral_interval = '2s'")),
    );
    let client = world.client(&format!("{using}{revoked}"));
    wait_until_registered(&directory, 2);
    let [mut to_web, mut to_mail] = [WEB, "mail.example.org"].map(|name| {
        let mut stream = client.api(format!("CONNECT {name} echo mode=framed\n")).unwrap();
        expect_ok(&mut stream);
        stream
    });
    world.write("revoked.keys", format!("\u{feff}# lost\r\n\r\n{} web", web.key.to_uppercase()));
    client.reload().unwrap();
    assert_eq!(read_frame(&mut to_web).0, 2);
    for host in [WEB, &web.host()] {
        expect_error(&mut client.cli(&["connect", host, "echo"]), &["untrusted", "revoked"]);
    }
    to_mail.write_all(&frame(0, 0, b"still")).unwrap();
    assert_eq!(read_frame(&mut to_mail).2, b"still");

    directory.reload().unwrap();
    wait_until_registered(&directory, 1);
    wait_for("the host to be told", || web.process.log().contains("revoked")).unwrap();

    // The cache forgets the first record when the name moves, but the connection still rests on it.
    world.write(
        "moved.cert",
        world.run(&["ca", "sign", "ca", "mail.example.org", &world.key("moved")]),
    );
    mail.edit_config(|text| text.replace("certificate =", "#")).unwrap();
    mail.reload().unwrap();
    let moved = world.host("moved", PORT + 2, &using);
    wait_for("the move", || answer_to(&client, "LOOKUP mail.example.org").contains(&moved.key))
        .unwrap();
    client.edit_config(|text| text.replace(TRUST, "")).unwrap();
    client.reload().unwrap();
    assert_eq!(read_frame(&mut to_mail).0, 2);
    expect_error(
        &mut client.cli(&["connect", "mail.example.org", "echo"]),
        &["not from a trusted CA"],
    );
    assert_eq!(world.echo.callers(), 2);
}

#[test]
fn client_can_refuse_keys_that_live_too_long() {
    let pair = Pair::start(direct(), minimalt_lab::Datapath::Udp, "max_key_lifetime = '1m'", "");
    expect_error(
        &mut pair.client.cli(&["connect", &pair.server.host(), "echo"]),
        &["untrusted", "max_key_lifetime"],
    );
    assert_eq!(pair.echo.callers(), 0);
}

#[test]
fn directory_that_replays_an_old_record_does_not_shut_out_the_next() {
    let world = World::new(direct());
    let liar = world.keyed(&world.lab.server, "directory0", DIRECTORY_PORT, "");
    let mut offer = liar.api(format!("LISTEN {SERVICE} allow=anyone\n")).unwrap();
    expect_ok(&mut offer);
    let (honest, old) = (
        world.directory(1, NO_DNS),
        forge(&world, "old", &certificate(&world, "ca", WEB, "old", Date::now())),
    );
    let web = world.host("web", PORT + 1, &world.using(&[1]));
    wait_until_registered(&honest, 1);
    let client = world.client(&world.using(&[0, 1]));
    let mut stream = client.api(format!("CONNECT {WEB} echo\n")).unwrap();
    answer_with(&liar, &old);
    assert_eq!(field(&expect_ok(&mut stream), "server"), web.key);
}

#[test]
fn lookups_that_wait_for_the_dns_keep_no_host_from_registering() {
    let world = World::new(direct());
    let _silent = world.lab.server.enter(|| std::net::UdpSocket::bind((SERVER, 53))).unwrap();
    let directory = world.directory(0, &format!("dns.resolvers = ['{SERVER}:53']"));
    let (client, _) = (world.client(""), world.key("web"));
    let line =
        format!("CONNECT {}@{SERVER}:{DIRECTORY_PORT} {SERVICE} mode=framed\n", directory.key);
    let record = forge(&world, "web", &certificate(&world, "ca", WEB, "web", Date::now()));
    client.edit_config(|text| text + "[user.web]\nkey = 'web.key'\nuids = [0]").unwrap();
    client.reload().unwrap();
    for index in 0..1100 {
        let question = frame(0, REQUEST_CERT, format!("host{index}.example.org").as_bytes());
        client.api([line.clone().into(), question, frame(1, 0, b"")].concat()).unwrap();
    }
    wait_for("the questions", || directory.count("names/directory/requests") == 1100).unwrap();
    ask(&client, &directory, "user=web", GIVE_CERT, &record);
    assert_eq!(directory.count("names/directory/registered"), 1);
}
