//! Serves the connections that the pod's rules have redirected.

use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};

use super::addressing::Entrypoint;
use super::{LocalListener, LocalService};
use crate::capture::{self, is_mesh_address};
use crate::transport::{Audience, ConnectionState};
use crate::{panics, platform};

impl LocalListener {
    pub fn serve_captured(self: &Arc<Self>, socket: TcpListener) {
        let listener = self.clone();
        self.node.server.accept(socket, Audience::Agent, move |stream, state| {
            listener.clone().serve_redirected(stream, state)
        });
    }

    async fn serve_redirected(self: Arc<Self>, stream: TcpStream, state: Arc<ConnectionState>) {
        let (Ok(destination), Some(pod)) = (platform::original_destination(&stream), self.node.pod.get())
        else {
            return;
        };
        let entrypoint = match (pod.services.by_address(destination), destination.to_string().parse()) {
            _ if is_mesh_address(destination.ip()) => Entrypoint::MainPort,
            (Some(service), Ok(address)) => {
                let config = self.node.config.load_full();
                match self.node.outbound.connect_around_mesh(&config, &service, &address).await {
                    Some(upstream) => return self.pass_on(stream, upstream),
                    None => Entrypoint::Service(address),
                }
            }
            // It was sent to this very port.
            _ if destination.ip().is_loopback() => return,
            // A Service that has left the mesh stays in the rules for some minutes.
            _ => {
                let Ok(upstream) = capture::connect(&destination.to_string()).await else { return };
                return self.pass_on(stream, upstream);
            }
        };
        self.node.server.clone().serve_auto(stream, state, LocalService { listener: self, entrypoint }).await;
    }

    fn pass_on(&self, mut stream: TcpStream, mut upstream: TcpStream) {
        let Ok(open) = self.node.context.open_call(self.node.config.load().limits.streams) else { return };
        tokio::spawn(panics::contained(async move {
            let _ = tokio::io::copy_bidirectional(&mut stream, &mut upstream).await;
            drop(open);
        }));
    }
}
