//! Our typed RPC, over the library. Calls share one connection, as gRPC's do.

use crate::message::Text;
use crate::setup::Setup;
use crate::{library, tasks};
use anyhow::Result;
use minimalt_runtime::rpc::{Caller, Function, Service};
use minimalt_workload::PATIENCE;
use std::sync::Arc;

const EXCHANGE: Function<Text, Text> = Function::new(1);

pub async fn serve(setup: Setup) -> Result<()> {
    let service = Service::new().handle(EXCHANGE, |_, _| async { Ok(Text::reply()) });
    Err(Arc::new(service).serve(&library::listen(&setup)?).await.into())
}

pub async fn load(setup: Setup) -> Result<()> {
    let library = library::Client::new(&setup)?;
    let shared = Caller::dial(library.endpoint.clone(), library.shared.clone());
    tasks::load(Client { library, shared }).await
}

#[derive(Clone)]
struct Client {
    library: library::Client,
    shared: Caller,
}

async fn call(caller: &Caller) -> Result<()> {
    caller.call(EXCHANGE, &Text::request(), PATIENCE).await?.check_is_reply()
}

impl tasks::Client for Client {
    type Stream = Caller;

    async fn call_anew(&self) -> Result<()> {
        call(&Caller::dial(self.library.endpoint.clone(), self.library.own.clone())).await
    }

    async fn call(&self) -> Result<()> {
        call(&self.shared).await
    }

    async fn open(&self) -> Result<Caller> {
        Ok(self.shared.clone())
    }
}

impl tasks::Stream for Caller {
    async fn exchange(&mut self) -> Result<()> {
        call(self).await
    }
}
