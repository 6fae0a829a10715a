use super::*;
use minimalt_lab::PORT;

impl World {
    fn openssl(&self, script: &str) {
        output(Command::new("sh").current_dir(self.lab.path("")).args(["-ec", script])).unwrap();
    }

    /// A root and an intermediate, as a public CA has. The root joins `ca/ca.pem`.
    pub(super) fn openssl_ca(&self) {
        self.openssl(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-384 -nodes -subj /CN=root -keyout root.pem -out root.crt
             openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=middle -CA root.crt -CAkey root.pem -keyout middle.pem -out middle.crt
             cat root.crt >> ca/ca.pem",
        );
    }

    /// `make_key` writes to standard output. Returns the arguments of `minimalt cert`.
    pub(super) fn openssl_leaf(&self, label: &str, make_key: &str, names: &str) -> [String; 6] {
        self.openssl(&format!(
            "openssl {make_key} > {label}.pem
             openssl req -x509 -key {label}.pem -subj /CN={label} -CA middle.crt -CAkey middle.pem -days 5 \
               -addext basicConstraints=CA:FALSE -addext 'subjectAltName={names}' | cat - middle.crt > {label}.crt"
        ));
        [
            "cert",
            &self.key(label),
            "--chain",
            &format!("{label}.crt"),
            "--leaf-key",
            &format!("{label}.pem"),
        ]
        .map(Into::into)
    }
}

fn as_people_save(text: &str) -> String {
    format!("\u{feff}\r\n{}", text.trim_end().replace('\n', " \r\n\r\n"))
}

#[test]
fn certificates_from_stock_openssl_work_however_they_are_saved() {
    let world = World::new(direct());
    world.openssl_ca();
    world.write("ca/ca.pem", as_people_save(&world.read("ca/ca.pem")));
    let (directory, using) = (world.directory(0, NO_DNS), world.using(&[0]));
    let client = world.client(&using);
    let leaves = [
        ("ed", "genpkey -algorithm ed25519", "DNS:ED.example.org"),
        ("p256", "ecparam -genkey -name prime256v1", "DNS:p256.example.org"),
        ("p384", "genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-384", "DNS:*.example.org"),
        ("rsa", "genrsa 2048", "DNS:other.example.org,DNS:rsa.example.org"),
        ("old", "genrsa -traditional 2048", "DNS:old.example.org"),
    ];
    let mut hosts = Vec::new();
    for (index, (label, make_key, names)) in (0..).zip(leaves) {
        let (arguments, name) =
            (world.openssl_leaf(label, make_key, names), format!("{label}.example.org"));
        for file in [&arguments[3], &arguments[5]] {
            world.write(file, as_people_save(&world.read(file)));
        }
        let choice: &[&str] = if names.contains(['*', ',']) { &["--name", &name] } else { &[] };
        let certificate = output(world.command(&[]).args(arguments).args(choice)).unwrap();
        world.write(&format!("{label}.cert"), as_people_save(&certificate));
        hosts.push(world.host(
            label,
            PORT + index,
            &format!("{using}name = '{}.'", name.to_uppercase()),
        ));
        wait_until_registered(&directory, u64::from(index) + 1);
        check_echo(&client, &name, "");
    }
    assert_eq!(hosts[0].status()["names"]["expires_soon"], true);
    expect_log(&hosts[0], &["expires at"]);
    assert!(output(&mut hosts[0].cli(&["status"])).unwrap().contains("RENEW"));

    let key = world.key("ed");
    for (chain, leaf_key, why) in [
        ("ed.crt", "rsa.pem", "does not belong"),
        ("ed.pem", "ed.pem", "BEGIN CERTIFICATE"),
        ("ed.crt", "ed.crt", "no unencrypted PEM private key"),
        ("p384.crt", "p384.pem", "--name"),
    ] {
        expect_error(
            &mut world.command(&["cert", &key, "--chain", chain, "--leaf-key", leaf_key]),
            &[why],
        );
    }
    world.write("plain.toml", format!("key = 'ed.key'\ncertificate = 'ed.crt'\n{using}"));
    expect_error(&mut world.command(&["check", "--config", "plain.toml"]), &["minimalt cert"]);
}

#[test]
fn mistakes_with_a_ca_or_certificate_are_named() {
    let world = World::new(Lab::loopback().unwrap());
    let (key, before) = (world.key("web"), world.read("ca/ca.key"));
    expect_error(&mut world.command(&["ca", "init", "ca"]), &["never overwritten"]);
    assert_eq!(world.read("ca/ca.key"), before);
    expect_error(&mut world.command(&["ca", "sign", "nowhere", WEB, &key]), &["ca init"]);
    expect_error(&mut world.command(&["ca", "sign", "ca", WEB, "web.key"]), &["minimalt pubkey"]);

    let certificate = world.run(&["ca", "sign", "ca", WEB, &key, "--days", "90"]);
    world.write("web.cert", &certificate);
    world.write("cut.cert", &certificate[..certificate.len() - 100]);
    world.key("other");
    let usual = format!(
        "key = 'web.key'\ncertificate = 'web.cert'\nlisten = '127.0.0.1:0'\nsocket = 's'\n{TRUST}{}",
        world.using(&[0])
    );
    world.write("c.toml", &usual);
    assert!(!world.run(&["check", "--config", "c.toml"]).contains("warning"));
    for (from, to, why) in [
        ("web.key", "other.key", "certifies the key"),
        ("web.cert", "cut.cert", "cut short"),
        ("web.cert", "web.key", "is not a certificate file"),
        ("ca/ca.pem", "ca/ca.key", "cannot trust"),
        ("socket", "name = 'mail.example.org'\nsocket", "not mail.example.org"),
        ("directory =", "#", "needs a directory"),
        ("socket", "roles = ['boss']\nsocket", "line 4"),
    ] {
        world.write("c.toml", usual.replace(from, to));
        let message = expect_error(&mut world.command(&["check", "--config", "c.toml"]), &[why]);
        assert!(!message.contains("secret-key-v0 "), "{message}");
    }
}
