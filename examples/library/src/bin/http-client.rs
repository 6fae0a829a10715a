//! Fetches a page over MinimaLT: `http-client KEY@ADDRESS:PORT PATH`.

use anyhow::{Result, bail};
use http_body_util::BodyExt;
use hyper::Request;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use minimalt_runtime::{Dial, Endpoint};
use std::io::Write;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, host, path] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: http-client KEY@ADDRESS:PORT PATH");
    };
    let endpoint = Endpoint::client()?;
    let connection = endpoint.connect(&Dial::new(host, "http")).await?;
    let (mut sender, driver) = http1::handshake(TokioIo::new(connection)).await?;
    tokio::spawn(driver);
    let request = Request::get(path).header("host", "localhost").body(String::new())?;
    let body = sender.send_request(request).await?.into_body().collect().await?;
    Ok(std::io::stdout().write_all(&body.to_bytes())?)
}
