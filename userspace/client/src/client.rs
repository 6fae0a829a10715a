use minimalt_api::reply::Resolved;
use minimalt_api::{
    ApiCommand, Connect, Line, Mode, Request, SYSTEM_SOCKET, path_from_env, user_socket,
};
use minimalt_rpc::frame::Header;
use minimalt_rpc::typed::{Acceptor, Connector};
use minimalt_rpc::{
    Code, Connection, Dial, Error, Fields, FrameSink, MAX_LINE, Receiver, Refusal, Sender,
};
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;

/// Linux takes a write of this size to a Unix socket whole or not at all.
const WHOLE_WRITE: usize = 32 * 1024;

struct SocketSink(OwnedWriteHalf);

impl FrameSink for SocketSink {
    fn poll_room(&mut self, _: &mut Context) -> Poll<io::Result<usize>> {
        Poll::Ready(Ok(WHOLE_WRITE))
    }

    fn poll_write(&mut self, cx: &mut Context, bytes: &[IoSlice]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, bytes)
    }

    fn abort(&mut self) {
        // A Unix socket shuts down at once, so nothing is left to wake for.
        let _ = Pin::new(&mut self.0).poll_shutdown(&mut Context::from_waker(Waker::noop()));
    }
}

#[derive(Debug, Clone)]
pub struct Client {
    socket: PathBuf,
}

impl Client {
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self { socket: socket.into() }
    }

    /// `MINIMALT_SOCKET`, else this user's own daemon if it has a socket, else the system's.
    pub fn from_environment() -> Self {
        let own = || user_socket().filter(|path| path.exists());
        Self::new(
            path_from_env("MINIMALT_SOCKET").or_else(own).unwrap_or_else(|| SYSTEM_SOCKET.into()),
        )
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    async fn reach(&self) -> Result<UnixStream, Error> {
        let no_daemon = |cause| Error::NoDaemon { path: self.socket.clone(), cause };
        UnixStream::connect(&self.socket).await.map_err(no_daemon)
    }

    /// Sends the request and `early` in one write, so that `early` travels in the first packet.
    async fn open(&self, request: Request, early: [&[u8]; 2]) -> Result<Connection, Error> {
        let opening = [request.encode()?.as_bytes(), early[0], early[1]].concat();
        let (read, mut write) = self.reach().await?.into_split();
        let mut receiver = Receiver::new(read);
        if let Err(error) = write.write_all(&opening).await {
            // A daemon that refuses the request says why before it closes.
            receiver.accepted().await?;
            return Err(error.into());
        }
        Ok(Connection { sender: Sender::new(SocketSink(write)), receiver })
    }

    /// Returns without waiting for the service, so that sending can begin at once. A refusal comes
    /// from the first [`Receiver::receive`] or [`Receiver::accepted`].
    pub async fn connect(&self, dial: &Dial) -> Result<Connection, Error> {
        self.open(Request::Connect(Connect::new(dial, true)), [&[]; 2]).await
    }

    /// As [`Self::connect`], with a message that travels in the very first packet.
    pub async fn connect_with(
        &self,
        dial: &Dial,
        function: u16,
        payload: &[u8],
    ) -> Result<Connection, Error> {
        let header = Header::message(function, payload.len())?.encode();
        self.open(Request::Connect(Connect::new(dial, true)), [&header, payload]).await
    }

    /// As [`Self::connect_with`], for a datagram. [`Dial::datagrams`] must be set.
    pub async fn connect_with_datagram(
        &self,
        dial: &Dial,
        function: u16,
        payload: &[u8],
    ) -> Result<Connection, Error> {
        let header = Header::datagram(function, payload.len())?.encode();
        self.open(Request::Connect(Connect::new(dial, true)), [&header, payload]).await
    }

    /// Whether `host` is an alias or has a verified record. False only when it is certain that it
    /// has none: a timeout or a failed verification is an error.
    pub async fn is_known(&self, host: &str) -> Result<bool, Error> {
        let (fields, _) = self.command(&ApiCommand::Resolve { host: host.into() }).await?;
        match Resolved::parse(&fields)?.known.as_str() {
            "yes" => Ok(true),
            "no" => Ok(false),
            _ => Err(Error::Invalid("the daemon did not say whether it knows the host".into())),
        }
    }

    /// Offers a service until the listener is dropped. Each of `allow` is a public key, `any-key` or
    /// `anyone`.
    pub async fn listen(
        &self,
        service: &str,
        allow: &[impl AsRef<str>],
    ) -> Result<Listener, Error> {
        let allow = allow.iter().map(|entry| entry.as_ref().into()).collect();
        let (_, offer) = self.begin(&ApiCommand::Listen { service: service.into(), allow }).await?;
        let mode = Mode { framed: true, confirm: true, ..Mode::default() };
        Ok(Listener { client: self.clone(), service: service.into(), mode, offer })
    }

    async fn send_line(&self, line: String) -> Result<(Fields, BufReader<UnixStream>), Error> {
        let (mut stream, mut reply) = (BufReader::new(self.reach().await?), String::new());
        // The reply, or its absence, says why a write failed.
        let _ = stream.write_all(line.as_bytes()).await;
        match (&mut stream).take(MAX_LINE as u64).read_line(&mut reply).await {
            Ok(_) if reply.ends_with('\n') => Ok((Fields::parse(&reply)?, stream)),
            _ => Err(Refusal::unanswered().into()),
        }
    }

    async fn ask(&self, line: String) -> Result<(Fields, String), Error> {
        let ((fields, mut stream), mut rest) = (self.send_line(line).await?, String::new());
        stream.read_to_string(&mut rest).await?;
        Ok((fields, rest))
    }

    /// For a command that goes on after its `OK`. Returns the fields of that, and the socket.
    pub async fn begin(
        &self,
        command: &ApiCommand,
    ) -> Result<(Fields, BufReader<UnixStream>), Error> {
        self.send_line(command.encode()?).await
    }

    /// Returns the fields of the `OK`, which [`minimalt_api::reply`] reads, and all that follows the line.
    pub async fn command(&self, command: &ApiCommand) -> Result<(Fields, String), Error> {
        self.ask(command.encode()?).await
    }

    /// As [`Self::command`], for any words.
    pub async fn request(&self, words: &[&str]) -> Result<(Fields, String), Error> {
        self.ask(Line::of(words).encode()?).await
    }

    /// The JSON that `minimalt status --json` prints, which [`minimalt_api::Status`] reads.
    pub async fn status(&self) -> Result<String, Error> {
        Ok(self.command(&ApiCommand::Status { max_tunnels: None }).await?.1)
    }
}

impl Connector for Client {
    async fn connect_with(
        &self,
        dial: &Dial,
        function: u16,
        payload: &[u8],
    ) -> Result<Connection, Error> {
        self.connect_with(dial, function, payload).await
    }
}

pub struct Listener {
    client: Client,
    service: String,
    mode: Mode,
    offer: BufReader<UnixStream>,
}

impl Listener {
    /// As [`Dial::max_delay`], for what this side sends.
    pub fn max_delay(self, max_delay: Duration) -> Self {
        Self { mode: Mode { max_delay, ..self.mode }, ..self }
    }

    /// As [`Dial::datagrams`].
    pub fn datagrams(self, datagrams: bool) -> Self {
        Self { mode: Mode { datagrams, ..self.mode }, ..self }
    }

    /// Names an allowed user in the daemon's log and its list of connections.
    pub async fn label(&mut self, key: &str, label: &str) -> Result<(), Error> {
        let line = format!("{key} {label}").replace(char::is_control, " ") + "\n";
        Ok(self.offer.write_all(line.as_bytes()).await?)
    }

    /// Waits for a caller. The fields are `user`, `session` and `peer`. Several calls may wait at once.
    pub async fn accept(&self) -> Result<(Connection, Fields), Error> {
        let request = Request::Accept { service: self.service.clone(), mode: self.mode };
        let mut connection = self.client.open(request, [&[]; 2]).await?;
        let caller = connection.receiver.accepted().await?.clone();
        Ok((connection, caller))
    }

    /// As [`Self::accept`], but waits out a shortage of room or descriptors. So an error means that
    /// the offer is lost.
    pub async fn accept_patiently(&self) -> Result<(Connection, Fields), Error> {
        const EMFILE: i32 = 24;
        loop {
            match self.accept().await {
                Err(Error::Refused(Refusal { code: Code::Busy, .. })) => {}
                Err(Error::NoDaemon { cause, .. })
                    if cause.kind() == io::ErrorKind::WouldBlock
                        || cause.raw_os_error() == Some(EMFILE) => {}
                settled => return settled,
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

impl Acceptor for Listener {
    async fn next_caller(&self) -> Result<(Connection, Fields), Error> {
        self.accept_patiently().await
    }
}
