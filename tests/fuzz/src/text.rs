//! Every parser of what local users write: files, API lines, answers and frames.

use minimalt_api::Request;
use minimalt_client::Fields;
use minimalt_client::frame::FrameParser;
use minimalt_daemon::config::{self, Allow};
use minimalt_directory::HostAddress;
use minimalt_runtime::{keyfile, text};
use std::path::Path;

const KEY: &str = "25njqamcweflpvkl73j4szahhihoc4xt3ktcgjnpaingr5yhkena";

pub fn run(input: &[u8]) {
    if let Err(refusal) = Request::parse(input) {
        let line = refusal.to_line();
        assert!(
            line.len() <= minimalt_client::MAX_LINE && !line.trim_end().contains(char::is_control)
        );
        assert_eq!(Fields::parse(&line).map_err(|read| read.code), Err(refusal.code));
    }
    let mut parser = FrameParser::default();
    for mut piece in input.chunks(1 + input.len() % 11) {
        while let Ok(Some(_)) = parser.next(&mut piece) {}
    }
    let Ok(contents) = text::normalise(input.to_vec()) else { return };
    let _ = (keyfile::parse(&contents), contents.parse::<HostAddress>(), Fields::parse(&contents));
    // These two would have the parser ask the DNS, or open a file.
    let lower = contents.to_ascii_lowercase();
    if !lower.contains("tcp") && !lower.contains('\\') {
        let _ = config::parse(&contents);
    }
    if !lower.contains("file:") {
        let _ = Allow::parse(&contents.split(',').collect::<Vec<_>>(), Path::new(""));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let config = format!(
        "key = 'a'\nlisten = '[::]:1'\nrekey_interval = '2m'\n[puzzle]\nmode = 'auto'\n\
         [service.web]\nto = 'unix:a'\nallow = ['anyone']\n[host.vm]\naddress = '{KEY}@vm:1'\n"
    );
    [
        &format!("CONNECT {KEY}@10.0.0.1:7400 web user=a mode=framed tunnel=own"),
        &format!("{KEY}@[fd00::1]:7400"),
        &format!("{KEY},any-key"),
        &format!("\u{feff}minimalt-secret-key-v0 {KEY}\r\n"),
        &config,
        "LISTEN web allow=anyone",
        "BLOCK 10.0.0.0/8 for=10m",
        "PUZZLE always bits=9",
        "OK user=- session=00",
        "\0\0\x07\0\0\0\x02hi\x01\0\0\0\0\0\0\x02\0\0\0\0\0\0",
    ]
    .map(Vec::from)
    .into()
}
