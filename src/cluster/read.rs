//! Consistent reads of objects that anyone may have written.

use std::pin::Pin;
use std::time::Duration;

use futures::{AsyncBufRead, AsyncBufReadExt};
use hyper::header::{ACCEPT_ENCODING, HeaderValue};
use kube::Client;
use kube::api::{GetParams, ListParams};
use kube::core::Request;

use super::decode::{self, Object, Splitter, Undecodable};
use super::{CallError, call_within};

const LARGEST_PAGE: u32 = 250;
const SMALLEST_PAGE: u32 = 10;
/// The API server may build a page whole, and gives up on it after a minute. So pages shrink after one of this size.
const PAGE_BYTES: usize = 16 * 1024 * 1024;
/// How long a page may take to begin, and then to go on.
const PAGE_PATIENCE: Duration = Duration::from_secs(30);

/// An answer that is still arriving.
pub(super) struct Body {
    stream: Pin<Box<dyn AsyncBufRead + Send>>,
    splitter: Splitter,
    /// The longest wait for more.
    patience: Duration,
    bytes_read: usize,
}

/// All objects of the collection at `path`.
pub async fn list<T: Object>(client: &Client, path: &str) -> Result<Vec<T>, CallError> {
    Ok(list_with(client, path, ListParams::default(), Some)
        .await?
        .0)
}

/// What `keep` makes of each object, and the version of the list.
pub async fn list_with<V: Object, T>(
    client: &Client,
    path: &str,
    mut params: ListParams,
    keep: impl Fn(V) -> Option<T>,
) -> Result<(Vec<T>, String), CallError> {
    let (request, mut items, mut page_size) = (Request::new(path), Vec::new(), LARGEST_PAGE);
    loop {
        params.limit = Some(page_size);
        let get = if V::METADATA_ONLY {
            request.list_metadata(&params)
        } else {
            request.list(&params)
        };
        let page = async {
            let (mut body, mut kept) = (
                Body::open(client, get, Splitter::list(), PAGE_PATIENCE).await?,
                Vec::new(),
            );
            while let Some(text) = body.next().await? {
                kept.extend(
                    Some(decode::object(&text)?)
                        .filter(V::is_worth_listing)
                        .and_then(&keep),
                );
            }
            Ok::<_, CallError>((kept, body.bytes_read, decode::page_end(body.splitter)?))
        };
        let (kept, bytes, end) = match page.await {
            Ok(page) => page,
            Err(CallError::Refused(status)) if status.code != 504 => {
                return Err(CallError::Refused(status));
            }
            Err(error) if page_size == SMALLEST_PAGE => return Err(error),
            // It may have been too large to send in time, and would be so again in a new list.
            Err(_) => {
                page_size = SMALLEST_PAGE;
                continue;
            }
        };
        items.extend(kept);
        if end.next_page.is_empty() {
            return Ok((items, end.resource_version));
        }
        params.continue_token = Some(end.next_page);
        page_size = if bytes > PAGE_BYTES {
            SMALLEST_PAGE
        } else {
            LARGEST_PAGE.min(page_size * 2)
        };
    }
}

/// One object of the collection at `path`.
pub async fn get<T: Object>(
    client: &Client,
    path: &str,
    name: &str,
    limit: Duration,
) -> Result<Option<T>, CallError> {
    let read = async {
        let get = Request::new(path).get(name, &GetParams::default());
        let mut body = Body::open(client, get, Splitter::sequence(), limit).await?;
        let text = body.next().await?.unwrap_or_default();
        // A connection is used again only if its answer was read to the end.
        body.next().await?;
        Ok::<T, CallError>(decode::object(&text)?)
    };
    match tokio::time::timeout(limit, read)
        .await
        .map_err(|_| CallError::TimedOut(limit))?
    {
        Err(error) if error.has_code(404) => Ok(None),
        answer => answer.map(Some),
    }
}

impl Body {
    pub async fn open(
        client: &Client,
        request: Result<hyper::Request<Vec<u8>>, kube::core::request::Error>,
        splitter: Splitter,
        patience: Duration,
    ) -> Result<Self, CallError> {
        let mut request = request.map_err(kube::Error::BuildRequest)?;
        request
            .headers_mut()
            .insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let stream = Box::pin(call_within(patience, client.request_stream(request)).await?);
        Ok(Self {
            stream,
            splitter,
            patience,
            bytes_read: 0,
        })
    }

    /// The text of the next object, or nothing at the end.
    pub async fn next(&mut self) -> Result<Option<String>, CallError> {
        loop {
            let more = async {
                self.stream
                    .fill_buf()
                    .await
                    .map_err(kube::Error::ReadEvents)
            };
            let mut bytes = call_within(self.patience, more).await?;
            let arrived = bytes.len();
            let object = self.splitter.next(&mut bytes).map_err(Undecodable::from)?;
            let used = arrived - bytes.len();
            self.stream.consume_unpin(used);
            self.bytes_read += used;
            if arrived == 0 || object.is_some() {
                return Ok(object);
            }
        }
    }
}
