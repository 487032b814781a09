//! HTTPS for the webhook.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use hyper::body::Body;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::Admitter;
use super::review::{self, Answer, InvalidReview, Review, Subject};
use crate::net::{Accepted, HANDSHAKE_TIMEOUT, Listener};
use crate::pki::WebhookTls;

pub const MAX_CONNECTIONS: usize = 4096;
/// The API server takes objects of up to 3 MiB, and a review can carry two.
const MAX_BODY: usize = 7 * 1024 * 1024;
/// The most that all bodies being read may take together.
const BODY_MEMORY: usize = 32 * 1024 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than the API server keeps an idle connection, so that it is the one to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long calls under way may take to finish once the listener is closed.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// Kept back from the API server's deadline, so that a refusal reaches it in time.
const MARGIN: Duration = Duration::from_millis(500);

type Decoder<T> = fn(&[u8]) -> Result<Review<T>, InvalidReview>;

struct Server {
    admitter: Admitter,
    body_memory: Semaphore,
    draining: CancellationToken,
}

/// From `draining` on, every answer asks the API server to use a new connection, which its Service
/// will send to another replica. At `stop`, the calls under way are finished.
pub async fn serve(
    listener: Listener,
    tls: WebhookTls,
    admitter: Admitter,
    draining: CancellationToken,
    stop: CancellationToken,
) {
    let server = Arc::new(Server { admitter, body_memory: Semaphore::new(BODY_MEMORY), draining });
    let router = Router::new()
        .route("/validate-pods", post(validate_pod))
        .route("/validate-claims", post(validate_claim))
        .route("/mutate-pods", post(mutate_pod))
        .with_state(server);
    let graceful = GracefulShutdown::new();
    while let Some(Accepted { stream, from, place }) = stop.run_until_cancelled(listener.accept()).await {
        let (tls, service, watcher) = (tls.clone(), TowerToHyperService::new(router.clone()), graceful.watcher());
        tokio::spawn(async move {
            let _place = place;
            match tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
                Ok(Ok(stream)) => {
                    let mut http = http1::Builder::new();
                    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
                    _ = watcher.watch(http.serve_connection(TokioIo::new(stream), service)).await;
                }
                // The API server dials ahead, and drops the connections that it turns out not to need.
                Ok(Err(error)) if error.kind() != std::io::ErrorKind::InvalidData => {}
                Ok(Err(error)) => tracing::warn!(%from, %error, "refused a webhook connection"),
                Err(_) => tracing::debug!(%from, "a webhook handshake timed out"),
            }
        });
    }
    drop(listener);
    _ = tokio::time::timeout(DRAIN_TIMEOUT, graceful.shutdown()).await;
}

async fn validate_pod(State(server): State<Arc<Server>>, request: Request) -> Response {
    answer(&server, request, Review::decode, Admitter::admit_pod).await
}

async fn validate_claim(State(server): State<Arc<Server>>, request: Request) -> Response {
    answer(&server, request, Review::decode, Admitter::admit_claim).await
}

async fn mutate_pod(State(server): State<Arc<Server>>, request: Request) -> Response {
    answer(&server, request, Review::decode_unnamed, Admitter::gate).await
}

async fn answer<T: Subject>(
    server: &Server,
    request: Request,
    decode: Decoder<T>,
    judge: impl AsyncFnOnce(&Admitter, &Review<T>, Duration) -> Answer,
) -> Response {
    let allowed = review::time_allowed(request.uri().query()).saturating_sub(MARGIN);
    let mut response = match tokio::time::timeout(BODY_TIMEOUT, read(server, request, decode)).await {
        Ok(Ok(review)) => Json(review.respond(judge(&server.admitter, &review, allowed).await)).into_response(),
        Ok(Err(refusal)) => refusal.into_response(),
        Err(_) => (StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time").into_response(),
    };
    if server.draining.is_cancelled() {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn read<T>(server: &Server, request: Request, decode: Decoder<T>) -> Result<Review<T>, (StatusCode, String)> {
    let too_large = || (StatusCode::PAYLOAD_TOO_LARGE, format!("a review may have at most {MAX_BODY} bytes"));
    let declared = request.body().size_hint().exact().unwrap_or(MAX_BODY as u64);
    let size = u32::try_from(declared).ok().filter(|size| *size as usize <= MAX_BODY).ok_or_else(too_large)?;
    let _memory = server.body_memory.acquire_many(size).await;
    let body = axum::body::to_bytes(request.into_body(), MAX_BODY).await.map_err(|_| too_large())?;
    decode(&body).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
}
