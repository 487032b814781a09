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
/// The API server may build a page whole, and gives up on it after a minute. So pages are kept near this size.
const PAGE_BYTES: usize = 16 * 1024 * 1024;
/// How long a page may take to begin, and then to go on.
const PAGE_PATIENCE: Duration = Duration::from_secs(30);

/// Lists one collection, in pages that shrink where its objects are large.
pub struct Lister {
    request: Request,
    params: ListParams,
    page_size: u32,
}

/// An answer that is still arriving.
pub(super) struct Body {
    stream: Pin<Box<dyn AsyncBufRead + Send>>,
    splitter: Splitter,
    /// The longest wait for more.
    patience: Duration,
    bytes_read: usize,
}

impl Lister {
    pub fn new(path: &str) -> Self {
        Self { request: Request::new(path), params: ListParams::default(), page_size: LARGEST_PAGE }
    }

    pub fn with_fields(self, selector: &str) -> Self {
        Self { params: self.params.fields(selector), ..self }
    }

    /// What `keep` makes of each object, and the version of the list.
    pub async fn list<V: Object, T>(
        &mut self,
        client: &Client,
        keep: impl Fn(V) -> Option<T>,
    ) -> Result<(Vec<T>, String), CallError> {
        let (mut params, mut items) = (self.params.clone(), Vec::new());
        loop {
            params.limit = Some(self.page_size);
            let get = if V::METADATA_ONLY { self.request.list_metadata(&params) } else { self.request.list(&params) };
            let page = async {
                let mut body = Body::open(client, get, Splitter::list(), PAGE_PATIENCE).await?;
                while let Some(text) = body.next().await? {
                    items.extend(Some(decode::object(&text)?).filter(V::is_worth_listing).and_then(&keep));
                }
                Ok::<_, CallError>((body.bytes_read, decode::page_end(body.splitter)?))
            };
            let (bytes, end) = page.await.inspect_err(|error| {
                if !matches!(error, CallError::Refused(status) if status.code != 504) {
                    self.page_size = self.page_size.div_ceil(4);
                }
            })?;
            if bytes > PAGE_BYTES {
                self.page_size = self.page_size.div_ceil(2);
            } else if bytes < PAGE_BYTES / 4 {
                self.page_size = LARGEST_PAGE.min(self.page_size * 4);
            }
            if end.next_page.is_empty() {
                return Ok((items, end.resource_version));
            }
            params.continue_token = Some(end.next_page);
        }
    }
}

/// All objects of the collection at `path`.
pub async fn list<T: Object>(client: &Client, path: &str) -> Result<Vec<T>, CallError> {
    Ok(Lister::new(path).list(client, Some).await?.0)
}

/// One object of the collection at `path`.
pub async fn get<T: Object>(client: &Client, path: &str, name: &str, limit: Duration) -> Result<Option<T>, CallError> {
    let read = async {
        let get = Request::new(path).get(name, &GetParams::default());
        let mut body = Body::open(client, get, Splitter::sequence(), limit).await?;
        let text = body.next().await?.unwrap_or_default();
        // A connection is used again only if its answer was read to the end.
        body.next().await?;
        Ok::<T, CallError>(decode::object(&text)?)
    };
    match tokio::time::timeout(limit, read).await.map_err(|_| CallError::TimedOut(limit))? {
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
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let stream = Box::pin(call_within(patience, client.request_stream(request)).await?);
        Ok(Self { stream, splitter, patience, bytes_read: 0 })
    }

    /// The text of the next object, or nothing at the end.
    pub async fn next(&mut self) -> Result<Option<String>, CallError> {
        loop {
            let more = async { self.stream.fill_buf().await.map_err(kube::Error::ReadEvents) };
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
