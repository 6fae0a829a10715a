//! Serves HTTP over MinimaLT: `http-server KEY_FILE ADDRESS:PORT`. It prints its address.

use anyhow::{Context, Result, bail};
use hyper::Response;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use minimalt_runtime::{Allow, Endpoint, keyfile};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, key, listen] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: http-server KEY_FILE ADDRESS:PORT");
    };
    let endpoint = Endpoint::builder().key(keyfile::read_or_create(key)?).bind(listen.parse()?)?;
    let listener = endpoint.listen("http", Allow::Anyone)?;
    println!("{}", endpoint.address().context("it has a key")?);
    loop {
        let (connection, _caller) = listener.accept().await?;
        let greet = service_fn(|request| async move {
            Response::builder().body(format!("hello from {}\n", request.uri().path()))
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(connection), greet));
    }
}
