//! One request on a plain connection that was opened for it.

use http::header::HOST;
use http::{HeaderValue, Request, Response, Uri};
use tokio::net::TcpStream;

use super::headers::ParserLimits;
use super::http1::client::Client;
use super::http2::client::{Connection, Pool};
use super::{Body, Head};
use crate::error::{Code, Result};

/// Only gRPC needs HTTP/2.
pub async fn send_on(
    stream: TcpStream,
    limits: ParserLimits,
    head: Head,
    body: Body,
) -> Result<Response<Body>> {
    let (is_grpc, mut request) = (head.is_grpc(), Request::new(body));
    (*request.method_mut(), *request.headers_mut()) = (head.method, head.headers);
    if !is_grpc {
        *request.uri_mut() = head.target.into();
        request.headers_mut().extend(HeaderValue::from_str(head.host.as_str()).map(|host| (HOST, host)));
        return Client::connected(stream, limits, true).send(request).await;
    }
    let uri = Uri::builder().scheme("http").authority(head.host).path_and_query(head.target).build();
    *request.uri_mut() = uri.map_err(|error| Code::InvalidRequest.because(error))?;
    let lease = Pool::default().connect(Connection::open(Box::new(stream), None, limits)).await?;
    Ok(lease.send(request).await?.map(|body| body.with_guard(lease)))
}
