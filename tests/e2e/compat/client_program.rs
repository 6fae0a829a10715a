//! A program that uses all of the released client crate. It is built against that and against this one.

use anyhow::{Result, ensure};
use minimalt_client::frame::{HEADER_LEN, Header, Kind, MAX_DATAGRAM, MAX_PAYLOAD};
use minimalt_client::rpc::{CallError, Caller, Function, MAX_CONNECTIONS, MAX_IN_FLIGHT, Service};
use minimalt_client::{
    Client, Code, Connection, Dial, Error, Fields, Listener, MAX_DELAY, MAX_LINE, Message,
    Receiver, Refusal, SYSTEM_SOCKET, Sender, user_socket,
};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

const DOUBLE: Function<u32, u32> = Function::new(1);

fn explain(error: &Error) -> String {
    match error {
        Error::NoDaemon { path, cause } => format!("{} {cause}", path.display()),
        Error::Refused(Refusal { code, explanation }) => format!("{code} {explanation}"),
        Error::Reset(text) | Error::Invalid(text) => text.clone(),
    }
}

fn use_offline_parts() -> Result<()> {
    let _: (Option<PathBuf>, &str, Duration) = (user_socket(), SYSTEM_SOCKET, MAX_DELAY);
    ensure!([MAX_LINE, MAX_IN_FLIGHT, MAX_CONNECTIONS] == [4096, 256, 4096]);
    let bytes: [u8; HEADER_LEN] = Header::datagram(7, MAX_DATAGRAM)?.encode();
    ensure!(
        Header::parse(bytes)? == Header { kind: Kind::Datagram, function: 7, len: MAX_DATAGRAM }
    );
    ensure!(Header::message(0, MAX_PAYLOAD + 1).is_err_and(|error| !explain(&error).is_empty()));
    ensure!([Header::END.kind, Header::RESET.kind] == [Kind::End, Kind::Reset]);
    let refusal = Code::Busy.because("full");
    ensure!(refusal.code.is_safe_to_retry() && Fields::parse(&refusal.to_line()) == Err(refusal));
    Ok(())
}

async fn exchange(client: &Client, listener: &Listener, dial: &Dial) -> Result<()> {
    let mut ours: Connection = client.connect_with(dial, 7, b"ping").await?;
    let (Connection { sender, mut receiver }, caller) = listener.accept().await?;
    let (mut sender, session): (Sender, _) = (sender, caller.get("session"));
    ensure!(ours.receiver.accepted().await?.get("session") == session);
    let ping = Message { function: 7, payload: b"ping".into(), is_datagram: false };
    ensure!(Receiver::receive(&mut receiver).await? == Some(ping));
    let mut message = Message::default();
    sender.send_datagram(8, b"pong").await?;
    ensure!(ours.receiver.receive_into(&mut message).await? && message.is_datagram);
    sender.send(9, b"").await?;
    sender.finish().await?;
    ours.sender.finish().await?;
    while ours.receiver.receive_into(&mut message).await? {}
    ours.receiver.closed().await?;

    let mut ours = client.connect_with_datagram(dial, 1, b"x").await?;
    listener.accept_patiently().await?.0.sender.reset().await?;
    ensure!(ours.receiver.receive().await.is_err());
    Ok(())
}

/// `server` is the socket of the daemon at `host`.
pub async fn run(client: Client, server: &Path, host: &str) -> Result<()> {
    use_offline_parts()?;
    ensure!(client.is_known(host).await? && client.socket() != server);
    ensure!(client.status().await?.contains("\"tunnels\""));
    ensure!(client.request(&["LOOKUP", host]).await?.0.get("rtt_us").is_some());
    let listener = Client::new(server).listen("program", &["anyone"]).await?;
    let listener = Arc::new(listener.max_delay(Duration::ZERO).datagrams(true));
    let Dial { host, service, user, own_tunnel, max_delay, datagrams: _ } =
        Dial::new(host, "program");
    let dial = Dial { host, service, user, own_tunnel, max_delay, datagrams: true };
    exchange(&client, &listener, &dial).await?;

    let double = async |_: Arc<Fields>, number: u32| Ok(2 * number);
    let service = Arc::new(Service::new().handle(DOUBLE, double));
    let ours = client.connect(&dial).await?;
    let (theirs, caller) = listener.accept().await?;
    tokio::spawn(service.clone().answer(theirs, caller));
    tokio::spawn(async move { explain(&service.serve(&listener).await) });
    for caller in [Caller::over(ours), Caller::dial(client, dial)] {
        let within = Duration::from_secs(30);
        ensure!(caller.call(DOUBLE, &21, within).await? == 42);
        match caller.call(Function::<(), ()>::new(2), &(), within).await {
            Err(CallError::Connection(error)) => anyhow::bail!(explain(&error)),
            other => ensure!(matches!(other, Err(CallError::UnknownFunction(2)))),
        }
    }
    Ok(())
}

#[cfg(not(test))]
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args());
    run(Client::from_environment(), Path::new(&arguments[1]), &arguments[2]).await
}
