//! Accepting connections, with a bound on how many are open.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// How long the other side has to finish a TLS handshake and, between peers, to say who it is.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Listener {
    socket: TcpListener,
    places: Arc<Semaphore>,
    purpose: &'static str,
    most: usize,
}

/// Counts against its listener's bound for as long as `place` is kept.
pub struct Accepted {
    pub stream: TcpStream,
    pub from: SocketAddr,
    pub place: OwnedSemaphorePermit,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} for {purpose}: {source}")]
pub struct BindError {
    address: SocketAddr,
    purpose: &'static str,
    source: std::io::Error,
}

impl Listener {
    pub async fn bind(address: SocketAddr, purpose: &'static str, most: usize) -> Result<Self, BindError> {
        let socket = TcpListener::bind(address).await.map_err(|source| BindError { address, purpose, source })?;
        tracing::info!(%address, purpose, "listening");
        Ok(Self { socket, places: Arc::new(Semaphore::new(most)), purpose, most })
    }

    /// A connection beyond the bound is closed at once.
    pub async fn accept(&self) -> Accepted {
        let mut warned = false;
        loop {
            let problem = match self.socket.accept().await {
                Ok((stream, from)) => match self.places.clone().try_acquire_owned() {
                    Ok(place) => {
                        _ = stream.set_nodelay(true);
                        return Accepted { stream, from, place };
                    }
                    Err(_) => format!("{} are open already", self.most),
                },
                Err(error) => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    error.to_string()
                }
            };
            if !std::mem::replace(&mut warned, true) {
                tracing::warn!(purpose = self.purpose, problem, "refusing connections");
            }
        }
    }
}
