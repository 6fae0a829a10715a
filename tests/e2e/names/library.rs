//! Certified names from `minimalt-runtime`.

use super::*;
use crate::library::check_stream;
use minimalt_runtime::{Allow, Builder, Certificate, Dial, Endpoint, Trust, keyfile};

#[tokio::test]
async fn library_finds_a_daemons_name_and_registers_its_own() {
    let world = World::new(direct());
    let directory = world.directory(0, NO_DNS);
    let _web = world.host("web", 7401, &world.using(&[0]));
    let builder = || -> Builder {
        let mut trust = Trust::default();
        trust.add_authorities(&world.read("ca/ca.pem")).unwrap();
        Endpoint::builder()
            .trust(trust)
            .directory(format!("{}@{SERVER}:{DIRECTORY_PORT}", directory.key))
    };
    wait_until_registered(&directory, 1);
    world.lab.client.join();
    let client = builder().bind_client().unwrap();
    check_stream(client.connect(&Dial::new(WEB, "echo")).await.unwrap(), 1000).await;

    let text = world.run(&["ca", "sign", "ca", "app.example.org", &world.key("app")]);
    let key = keyfile::read_private(world.lab.path("app.key")).unwrap();
    let app = builder().key(key).certificate(Certificate::from_text(&text).unwrap(), &[]);
    let listener = app.bind_client().unwrap().listen("app", Allow::Anyone).unwrap();
    let caller = world.client(&world.using(&[0]));
    let call = tokio::task::spawn_blocking(move || {
        wait_until_registered(&directory, 2);
        answer_to(&caller, "CONNECT app.example.org app")
    });
    let _accepted = listener.accept().await.unwrap();
    assert!(call.await.unwrap().starts_with("OK"));
}
