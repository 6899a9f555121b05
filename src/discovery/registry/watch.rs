//! Watches one subject at the registry. The last snapshot stays in use while the registry is unreachable.

use std::sync::Arc;

use bytes::Bytes;
use http::Method;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::backoff::Backoff;
use super::client::{ClientAuth, RegistryClient};
use super::wire::RegistrySnapshot;
use crate::error::{Code, FailureLog, Result};
use crate::transport::Body;

/// Above the snapshot of a name with as many instances as the registry allows.
const MAX_LINE: usize = 8 << 20;

/// `None` until the first attempt ends. An error only while no snapshot has ever arrived.
type WatchState = Option<Result<Arc<RegistrySnapshot>, String>>;

#[derive(Clone)]
pub struct RegistryWatch {
    state: watch::Receiver<WatchState>,
    _task: Arc<AbortOnDropHandle<()>>,
}

impl RegistryWatch {
    /// Watches the URI `subject`, or without one the mesh, until the last clone is dropped.
    pub fn start(client: Arc<RegistryClient>, subject: Option<&str>) -> Self {
        let (sender, state) = watch::channel(None);
        let (path, is_mesh) = (format!("/watch/{}", subject.unwrap_or("mesh")), subject.is_none());
        let task = tokio::spawn(async move {
            let (mut backoff, mut failures) = (Backoff::default(), FailureLog::default());
            loop {
                let on_update = |snapshot: RegistrySnapshot| {
                    tracing::debug!(
                        watch = path,
                        instances = snapshot.instances.len(),
                        lapsed = snapshot.instances.iter().filter(|instance| instance.lapsed).count(),
                        splits = snapshot.splits.len(),
                        subscribers = snapshot.subscribers.len(),
                        barred = snapshot.barred.len(),
                        "registry update"
                    );
                    sender.send_replace(Some(Ok(Arc::new(snapshot))));
                    backoff.reset();
                    failures.clear();
                };
                if let Err(error) = stream_updates(&client, &path, on_update).await {
                    tracing::debug!(watch = path, cause = %error, "registry watch failed; reconnecting");
                    if !matches!(*sender.borrow(), Some(Ok(_))) {
                        sender.send_replace(Some(Err(error.detail.clone())));
                    }
                    if is_mesh && let ClientAuth::Certificate(identity) = &client.auth {
                        identity.note_own_bar(&error);
                    }
                    // All watches fail together, so only the mesh's logs a warning.
                    if is_mesh {
                        failures.report(
                            "cannot follow the registry; its last answers stay in use",
                            error.to_string(),
                        );
                    }
                }
                tokio::time::sleep(backoff.next_delay()).await;
            }
        });
        Self { state, _task: AbortOnDropHandle::new(task).into() }
    }

    /// The latest snapshot. Only the first call can have to wait.
    pub async fn latest(&mut self) -> Result<Arc<RegistrySnapshot>, String> {
        let state = self.state.wait_for(Option::is_some).await.ok().and_then(|state| state.clone());
        state.unwrap_or_else(|| Err("the sidecar is stopping".into()))
    }

    /// Waits for a snapshot that neither this method nor `latest` has returned yet.
    pub async fn next(&mut self) -> Option<Arc<RegistrySnapshot>> {
        loop {
            self.state.changed().await.ok()?;
            if let Some(Ok(snapshot)) = &*self.state.borrow_and_update() {
                return Some(snapshot.clone());
            }
        }
    }
}

/// Ends without an error when either side wants a new connection.
async fn stream_updates(
    client: &RegistryClient,
    path: &str,
    on_update: impl FnMut(RegistrySnapshot),
) -> Result<()> {
    let (response, lease) = client.open(Method::GET, path, Bytes::new()).await?;
    let superseded = lease.tls.as_ref().map(|session| session.own.superseded.clone()).unwrap_or_default();
    tokio::select! {
        outcome = read_snapshots(response.into_body(), on_update) => outcome,
        () = lease.retired().cancelled() => Ok(()),
        () = superseded.cancelled() => Ok(()),
    }
}

async fn read_snapshots(mut body: Body, mut on_update: impl FnMut(RegistrySnapshot)) -> Result<()> {
    let mut line = Vec::new();
    while let Some(data) = body.data().await.transpose()? {
        for piece in data.split_inclusive(|&byte| byte == b'\n') {
            line.extend_from_slice(piece);
            if line.len() > MAX_LINE {
                return Err(Code::TooLarge.because("an update from the registry is too long"));
            }
            if line.ends_with(b"\n") {
                let snapshot = serde_json::from_slice(&std::mem::take(&mut line));
                on_update(snapshot.map_err(|error| {
                    Code::Unreachable.because(format!("the registry's update is malformed: {error}"))
                })?);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whole_lines_are_read_however_the_body_is_chunked(sent in proptest::collection::vec("\\PC{0,9}", 0..5), size in 1usize..60) {
            let lines: String = sent.iter().map(|text| format!("{}\n", serde_json::json!({"authority": text}))).collect();
            let pieces: Vec<_> = format!("{lines}{{\"auth").as_bytes().chunks(size).map(|piece| Ok(Bytes::copy_from_slice(piece))).collect();
            let mut received = Vec::new();
            let body = Body::stream(futures_util::stream::iter(pieces));
            read_snapshots(body, |snapshot| received.push(snapshot.authority)).now_or_never().unwrap().unwrap();
            assert_eq!(received, sent);
        }
    }
}
