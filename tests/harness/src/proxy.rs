//! A forward proxy that speaks HTTP CONNECT and SOCKS5.
//!
//! It joins every tunnel to one server of the test's, whatever address is asked for.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio_util::task::AbortOnDropHandle;

use crate::Credentials;
use crate::tls::acceptor;

const SOCKS5: u8 = 5;

/// What a client asked for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tunnel {
    /// `host:port`
    pub to: String,
    /// The `Proxy-Authorization` header, or SOCKS5's `user:password`.
    pub login: Option<String>,
}

type Tunnels = Arc<Mutex<Vec<Tunnel>>>;

pub struct Proxy {
    pub address: SocketAddr,
    tunnels: Tunnels,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    /// With an identity, clients must speak TLS to it.
    pub fn new(listener: TcpListener, identity: Option<&Credentials>, server: SocketAddr) -> Self {
        let address = listener.local_addr().expect("a bound socket");
        let (tls, tunnels) = (identity.map(acceptor), Tunnels::default());
        let record = tunnels.clone();
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (tls, record) = (tls.clone(), record.clone());
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => carry(tls.accept(client).await?, server, record).await,
                        None => carry(client, server, record).await,
                    }
                });
            }
        });
        Self {
            address,
            tunnels,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// The different tunnels that were asked for since the last call.
    pub fn take_tunnels(&self) -> Vec<Tunnel> {
        let mut tunnels = std::mem::take(&mut *self.tunnels.lock().expect("the tunnels"));
        tunnels.sort();
        tunnels.dedup();
        tunnels
    }
}

/// Serves on a Unix socket, as konnectivity does for an API server.
pub(crate) fn serve_at(socket: &Path, server: SocketAddr) -> AbortOnDropHandle<()> {
    let listener = UnixListener::bind(socket).expect("a socket in the sandbox");
    AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(carry(client, server, Tunnels::default()));
        }
    }))
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

async fn carry(client: impl Stream, server: SocketAddr, record: Tunnels) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let is_socks = client.fill_buf().await?.first() == Some(&SOCKS5);
    let tunnel = if is_socks {
        accept_socks(&mut client).await?
    } else {
        accept_connect(&mut client).await?
    };
    record.lock().expect("the tunnels").push(tunnel);
    let mut server = TcpStream::connect(server).await?;
    server.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut server)
        .await
        .map(drop)
}

async fn accept_connect(client: &mut BufReader<impl Stream>) -> io::Result<Tunnel> {
    let mut lines = (&mut *client).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    let ["CONNECT", to, _] = request.split(' ').collect::<Vec<_>>()[..] else {
        return Err(io::Error::other(format!("no CONNECT: {request}")));
    };
    let mut login = None;
    while let Some(line) = lines.next_line().await? {
        let Some((header, value)) = line.split_once(": ") else {
            break;
        };
        if header.eq_ignore_ascii_case("proxy-authorization") {
            login = Some(value.to_owned());
        }
    }
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    Ok(Tunnel {
        to: to.to_owned(),
        login,
    })
}

/// RFC 1928, with the passwords of RFC 1929.
async fn accept_socks(client: &mut impl Stream) -> io::Result<Tunnel> {
    const BY_PASSWORD: u8 = 2;
    const IPV4: u8 = 1;
    client.read_u8().await?;
    let mut login = None;
    if counted_text(client)
        .await?
        .as_bytes()
        .contains(&BY_PASSWORD)
    {
        client.write_all(&[SOCKS5, BY_PASSWORD]).await?;
        client.read_u8().await?;
        login = Some(format!(
            "{}:{}",
            counted_text(client).await?,
            counted_text(client).await?
        ));
        client.write_all(&[1, 0]).await?;
    } else {
        client.write_all(&[SOCKS5, 0]).await?;
    }
    let [_version, _command, _reserved, kind] = client.read_u32().await?.to_be_bytes();
    let host = if kind == IPV4 {
        Ipv4Addr::from(client.read_u32().await?).to_string()
    } else {
        counted_text(client).await?
    };
    let to = format!("{host}:{}", client.read_u16().await?);
    client
        .write_all(&[SOCKS5, 0, 0, IPV4, 0, 0, 0, 0, 0, 0])
        .await?;
    Ok(Tunnel { to, login })
}

/// A length of one byte, and so many bytes.
async fn counted_text(client: &mut impl Stream) -> io::Result<String> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
