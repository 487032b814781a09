//! HTTPS for the webhook.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::BodyDataStream;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use hyper::Request;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::Admitter;
use super::review::{self, InvalidReview, Review};
use crate::net::{Accepted, Bounds, HANDSHAKE_TIMEOUT, Listener, Place};
use crate::pki::WebhookTls;
use crate::registration::{Route, Routes};
use crate::workload::{Claim, Pod};

pub const CONNECTIONS: Bounds = Bounds {
    all: 4096,
    strangers: 4096,
};
/// etcd takes objects of up to 1.5 MiB, JSON can spell each byte in six, and a review can carry two.
const MAX_BODY: usize = 19 * 1024 * 1024;
/// The most that all bodies being read may take together.
const BODY_MEMORY: usize = 32 * 1024 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// For the rest of a body that is turned down.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than the API server keeps an idle connection, so that it is the one to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long calls under way may take to finish once the listener is closed.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// Kept back from the API server's deadline, so that a refusal reaches it in time.
const MARGIN: Duration = Duration::from_millis(500);

type Rejection = (StatusCode, String);

struct Server {
    tls: WebhookTls,
    routes: Arc<Routes>,
    admitter: Admitter,
    body_memory: Semaphore,
    draining: CancellationToken,
}

enum Call {
    ValidatePod(Review<Pod>),
    ValidateClaim(Review<Claim>),
    MutatePod(Review<Pod>),
}

/// From `draining` on, every answer asks the API server to use a new connection, which its Service
/// will send to another replica. At `stop`, the calls under way are finished.
pub async fn serve(
    mut listener: Listener,
    tls: WebhookTls,
    routes: Arc<Routes>,
    admitter: Admitter,
    draining: CancellationToken,
    stop: CancellationToken,
) {
    let server = Arc::new(Server {
        tls,
        routes,
        admitter,
        body_memory: Semaphore::new(BODY_MEMORY),
        draining,
    });
    let graceful = GracefulShutdown::new();
    while let Some(Accepted {
        stream,
        from,
        place,
    }) = stop.run_until_cancelled(listener.accept()).await
    {
        let (server, watcher, place) = (server.clone(), graceful.watcher(), Arc::new(place));
        tokio::spawn(async move {
            place
                .hold(server.converse(stream, from, place.clone(), watcher))
                .await
        });
    }
    drop(listener);
    _ = tokio::time::timeout(DRAIN_TIMEOUT, graceful.shutdown()).await;
}

impl Server {
    async fn converse(
        self: Arc<Self>,
        stream: TcpStream,
        from: SocketAddr,
        place: Arc<Place>,
        watcher: Watcher,
    ) {
        let stream = match tokio::time::timeout(HANDSHAKE_TIMEOUT, self.tls.accept(stream)).await {
            Ok(Ok(stream)) => stream,
            // The API server dials ahead, and drops the connections that it turns out not to need.
            Ok(Err(error)) if error.kind() != std::io::ErrorKind::InvalidData => return,
            Ok(Err(error)) => return tracing::warn!(%from, %error, "refused a webhook connection"),
            Err(_) => return tracing::debug!(%from, "a webhook handshake timed out"),
        };
        let service = service_fn(move |request| {
            let (server, place) = (self.clone(), place.clone());
            async move {
                let mut response = server.answer(request, &place).await.into_response();
                if server.draining.is_cancelled() {
                    response
                        .headers_mut()
                        .insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response)
            }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT);
        _ = watcher
            .watch(http.serve_connection(TokioIo::new(stream), service))
            .await;
    }

    /// The path is checked first, so that a caller without the secret takes none of the memory for bodies.
    async fn answer(
        &self,
        request: Request<Incoming>,
        place: &Place,
    ) -> Result<Response, Rejection> {
        let arrived = tokio::time::Instant::now();
        let Some(route) = self.routes.find(request.uri().path()).await else {
            return Err((
                StatusCode::NOT_FOUND,
                "no webhook configuration names this path".to_owned(),
            ));
        };
        place.trust();
        let pending = self.routes.begin_call();
        let allowed =
            review::time_allowed(request.uri().query()).saturating_sub(MARGIN + arrived.elapsed());
        let mut body = axum::body::Body::new(request.into_body()).into_data_stream();
        let too_slow = |_| {
            Err((
                StatusCode::REQUEST_TIMEOUT,
                "the body did not arrive in time".to_owned(),
            ))
        };
        let call = match tokio::time::timeout(BODY_TIMEOUT, self.read(&mut body, route))
            .await
            .unwrap_or_else(too_slow)
        {
            Ok(call) => call,
            Err(rejection) => {
                // An API server that is cut off while it writes reports that, with the path, and not our answer.
                let rest = async { while let Some(Ok(_)) = body.next().await {} };
                if tokio::time::timeout(DISCARD_TIMEOUT, rest).await.is_ok() {
                    pending.answered();
                }
                return Err(rejection);
            }
        };
        let response = match call {
            Call::ValidatePod(review) => {
                review.respond(self.admitter.admit_pod(&review, allowed).await)
            }
            Call::ValidateClaim(review) => {
                review.respond(self.admitter.admit_claim(&review, allowed).await)
            }
            Call::MutatePod(review) => review.respond(self.admitter.gate(&review, allowed).await),
        };
        pending.answered();
        Ok(Json(response).into_response())
    }

    async fn read(&self, body: &mut BodyDataStream, route: Route) -> Result<Call, Rejection> {
        let too_large = || {
            (
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a review may have at most {MAX_BODY} bytes"),
            )
        };
        let declared = Body::size_hint(body).exact().unwrap_or(MAX_BODY as u64);
        let size = u32::try_from(declared)
            .ok()
            .filter(|size| *size as usize <= MAX_BODY)
            .ok_or_else(too_large)?;
        let _memory = self.body_memory.acquire_many(size).await;
        let mut whole = Vec::with_capacity(size as usize);
        while let Some(part) = body.next().await {
            let part = part.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?;
            if whole.len() + part.len() > MAX_BODY {
                return Err(too_large());
            }
            whole.extend_from_slice(&part);
        }
        Call::decode(&whole, route).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
    }
}

impl Call {
    fn decode(body: &[u8], route: Route) -> Result<Self, InvalidReview> {
        match route {
            Route::ValidatePods => Review::decode(body).map(Self::ValidatePod),
            Route::ValidateClaims => Review::decode(body).map(Self::ValidateClaim),
            Route::MutatePods => Review::decode_unnamed(body).map(Self::MutatePod),
            Route::Any => Self::decode(body, route_of(body)?),
        }
    }
}

/// Which webhook a review is for. A new pod gets its UID after the mutating step, and before the validating one.
fn route_of(body: &[u8]) -> Result<Route, InvalidReview> {
    #[derive(Deserialize)]
    struct Envelope {
        request: Asked,
    }
    #[derive(Deserialize)]
    struct Asked {
        object: Object,
    }
    #[derive(Deserialize)]
    struct Object {
        kind: String,
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    struct Metadata {
        uid: Option<String>,
    }
    let object = serde_json::from_slice::<Envelope>(body)?.request.object;
    Ok(match (object.kind.as_str(), object.metadata.uid) {
        ("ResourceClaim", _) => Route::ValidateClaims,
        (_, Some(_)) => Route::ValidatePods,
        (_, None) => Route::MutatePods,
    })
}
