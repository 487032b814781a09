//! A TCP proxy that stands for a network link, and for a Service in front of a site's replicas.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    Up,
    /// Connections are closed, and new ones too.
    Cut,
    /// Connections stay open and carry nothing, even after the link heals, as when a NAT forgets them.
    Silent,
    /// In each direction.
    Delayed(Duration),
    /// Bytes a second, in each direction of each connection, behind buffers that hold megabytes.
    Throttled(u32),
}

/// The backends that get new connections.
pub type Endpoints = Arc<Mutex<Vec<SocketAddr>>>;

/// A throttled link passes on so many bytes at a time.
const PACKET: usize = 500;

struct Chunk {
    due: Option<Instant>,
    bytes: Vec<u8>,
}

pub struct Link {
    pub address: SocketAddr,
    state: watch::Sender<LinkState>,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    pub fn new(listener: TcpListener, endpoints: Endpoints) -> Self {
        let address = listener.local_addr().expect("a bound socket");
        let (state, states) = watch::channel(LinkState::Up);
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                // In turn, so that every replica gets its part.
                let mut endpoints = endpoints.lock().expect("the endpoints");
                let first = endpoints.len().min(1);
                endpoints.rotate_left(first);
                connections.spawn(carry(client, endpoints.clone(), states.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Self {
            address,
            state,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn set(&self, state: LinkState) {
        self.state.send_replace(state);
    }
}

async fn carry(client: TcpStream, backends: Vec<SocketAddr>, states: watch::Receiver<LinkState>) {
    let mut broken = states.clone();
    let is_broken = |state: &LinkState| matches!(state, LinkState::Cut | LinkState::Silent);
    if *states.borrow() == LinkState::Cut {
        return;
    }
    let Ok(server) = TcpStream::connect(backends.as_slice()).await else {
        return;
    };
    _ = client.set_nodelay(true);
    _ = server.set_nodelay(true);
    let (mut from_client, mut to_client) = client.into_split();
    let (mut from_server, mut to_server) = server.into_split();
    let silenced = tokio::select! {
        biased;
        state = broken.wait_for(is_broken) => state.is_ok_and(|state| *state == LinkState::Silent),
        () = pump(&mut from_client, &mut to_server, &states) => false,
        () = pump(&mut from_server, &mut to_client, &states) => false,
    };
    if silenced {
        // Neither side learns that the other has given up.
        let mut one = tokio::io::sink();
        let mut other = tokio::io::sink();
        _ = tokio::join!(
            tokio::io::copy(&mut from_client, &mut one),
            tokio::io::copy(&mut from_server, &mut other)
        );
    }
}

async fn pump(
    from: &mut OwnedReadHalf,
    to: &mut OwnedWriteHalf,
    states: &watch::Receiver<LinkState>,
) {
    let (sender, mut queue) = mpsc::channel(256);
    let read = async move {
        let mut buffer = vec![0; 32 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            let due = if let LinkState::Delayed(delay) = *states.borrow() {
                Some(Instant::now() + delay)
            } else {
                None
            };
            let bytes = buffer[..length].to_vec();
            if sender.send(Chunk { due, bytes }).await.is_err() {
                break;
            }
        }
    };
    let write = async move {
        while let Some(Chunk { due, bytes }) = queue.recv().await {
            if let Some(due) = due {
                tokio::time::sleep_until(due).await;
            }
            let state = *states.borrow();
            if pass_on(&bytes, to, state).await.is_err() {
                break;
            }
        }
    };
    tokio::join!(read, write);
}

async fn pass_on(bytes: &[u8], to: &mut OwnedWriteHalf, state: LinkState) -> std::io::Result<()> {
    let LinkState::Throttled(rate) = state else {
        return to.write_all(bytes).await;
    };
    for packet in bytes.chunks(PACKET) {
        tokio::time::sleep(Duration::from_secs(packet.len() as u64) / rate).await;
        to.write_all(packet).await?;
    }
    Ok(())
}
