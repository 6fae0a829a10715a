//! From the frames that an application writes to its connection.

use super::Plaintext;
use minimalt_proto::{ConnectionKey, Endpoint};
use minimalt_rpc::frame::{FrameParser, Header, Kind, Piece};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct FrameWriter {
    pub parser: FrameParser,
    allows_datagrams: bool,
    /// A datagram that is split between writes.
    datagram: Option<(Header, Plaintext)>,
}

impl FrameWriter {
    pub fn new(allows_datagrams: bool) -> Self {
        Self { allows_datagrams, ..Self::default() }
    }

    /// After an error, which says what the application did, the caller must reset the connection.
    pub fn write(
        &mut self,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        mut bytes: &[u8],
    ) -> Result<(), String> {
        while let Some(piece) =
            self.parser.next(&mut bytes).map_err(|error| format!("bad frame: {error}"))?
        {
            match piece {
                Piece::Header(header) => match header.kind {
                    Kind::Message => endpoint.begin_message(key, header.function, header.len),
                    Kind::End => endpoint.finish(key),
                    Kind::Reset => return Err("this end reset it".into()),
                    Kind::Datagram if self.allows_datagrams => {
                        self.datagram = Some((header, Plaintext::default()));
                        self.continue_datagram(endpoint, key, &[]);
                    }
                    Kind::Datagram => {
                        return Err("bad frame: a datagram needs datagrams=yes".into());
                    }
                },
                Piece::Payload(payload) if self.datagram.is_some() => {
                    self.continue_datagram(endpoint, key, payload)
                }
                Piece::Payload(payload) => endpoint.write(key, payload),
            }
        }
        Ok(())
    }

    fn continue_datagram(&mut self, endpoint: &mut Endpoint, key: ConnectionKey, bytes: &[u8]) {
        let Some((header, partial)) = &mut self.datagram else { return };
        let bytes = if bytes.len() == header.len {
            bytes
        } else {
            partial.push(bytes);
            partial.bytes()
        };
        if bytes.len() == header.len {
            endpoint.send_datagram(key, header.function, bytes);
            self.datagram = None;
        }
    }
}
