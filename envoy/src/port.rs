//! Checks and holds the ports that Envoy will listen on.

use std::io;
use std::net::{SocketAddr, TcpListener};

use tokio::net::TcpSocket;

use crate::Error;

/// An address that was free. Port 0 is resolved here, not by Envoy, so that a restarted Envoy
/// comes back on the same port.
pub(crate) struct Port {
    pub(crate) address: SocketAddr,
    /// Bound but not listening. Linux lets Envoy bind beside it, and gives the port to no one who
    /// asks for a free one.
    _hold: Option<TcpSocket>,
}

impl Port {
    /// `flag` is what the user would change if the address cannot be had.
    pub(crate) fn reserve(address: SocketAddr, flag: &'static str) -> Result<Self, Error> {
        Self::bind(address).map_err(|cause| Error::Listen { address, flag, cause })
    }

    fn bind(address: SocketAddr) -> io::Result<Self> {
        // Unlike Envoy's default socket, this one fails beside a listener that set SO_REUSEPORT.
        let address = TcpListener::bind(address)?.local_addr()?;
        if !cfg!(target_os = "linux") {
            return Ok(Self { address, _hold: None });
        }
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Ok(Self { address, _hold: Some(socket) })
    }
}
