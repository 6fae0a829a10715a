//! An echo service behind the XDP gate: `xdp-echo KEY_FILE INTERFACE`, as root. It prints its address.

use anyhow::{Context, Result, bail};
use minimalt_runtime::{Allow, Connection, Endpoint, keyfile};
use minimalt_xdp::{HELPER_COMMAND, Options, Preference, serve_helper};

fn main() -> Result<()> {
    match &Vec::from_iter(std::env::args())[..] {
        // `minimalt_xdp::open` runs this program again, to attach the gate.
        [_, command, _, interfaces @ ..] if command == HELPER_COMMAND => {
            Ok(serve_helper(interfaces, |_| Ok(()))?)
        }
        [_, key, interface] => serve(key, interface),
        _ => bail!("usage: xdp-echo KEY_FILE INTERFACE"),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve(key: &str, interface: &str) -> Result<()> {
    let options = Options {
        interfaces: vec![interface.into()],
        preference: Preference::Xdp,
        ..Options::default()
    };
    let builder = Endpoint::builder().key(keyfile::read_or_create(key)?);
    // The gate stays attached for as long as `gate` is kept.
    let (endpoint, gate) =
        builder.bind_with("[::]:7400".parse()?, |io| minimalt_xdp::open(io, &options))?;
    gate.supervise()?;
    let listener = endpoint.listen("echo", Allow::Anyone)?;
    println!("{}", endpoint.address().context("it has a key")?);
    loop {
        let (Connection { mut sender, mut receiver }, _caller) = listener.accept().await?;
        tokio::spawn(async move {
            tokio::io::copy(&mut receiver, &mut sender).await?;
            anyhow::Ok(sender.finish().await?)
        });
    }
}
