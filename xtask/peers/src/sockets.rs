//! The shared load and service, over TCP and a layer on top of it.

use crate::orders;
use crate::setup::Setup;
use anyhow::Result;
use minimalt_workload::{Layer, Polling, Way, server};

pub fn serve(setup: &Setup, layer: &impl Layer) -> Result<()> {
    let (poll, listener) = (mio::Poll::new()?, server::listen(&setup.address.into())?);
    println!("listening");
    Ok(match setup.polls {
        true => server::serve_polling(poll, &listener, layer),
        false => server::serve(poll, &listener, layer),
    }?)
}

pub fn load(setup: &Setup, layer: impl Layer) -> Result<()> {
    let way = Way::tcp(setup.address);
    if setup.polls { obey(&way, &Polling(layer)) } else { obey(&way, &layer) }
}

fn obey(way: &Way, layer: &impl Layer) -> Result<()> {
    orders::announce();
    while let Some((workload, span)) = orders::next()? {
        orders::report(way.run(layer, workload, span)?);
    }
    Ok(())
}
