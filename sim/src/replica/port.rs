//! Keeping a port while nothing listens on it.

use std::io;
use std::net::{SocketAddr, TcpListener};

use tokio::net::TcpSocket;

/// A port that the system gives to nobody else. It refuses connections until a server that sets
/// `SO_REUSEADDR` listens there, so a server can be stopped and started without losing its address.
#[derive(Debug)]
pub struct Port {
    addr: SocketAddr,
    _bound: Option<TcpSocket>,
}

impl Port {
    /// Reserves `addr`, or a free port if its port is 0.
    pub fn reserve(addr: SocketAddr) -> io::Result<Self> {
        let socket = bound_socket(addr)?;
        let addr = socket.local_addr()?;
        // Only Linux lets a listener share the address with an idle socket.
        Ok(Self { addr, _bound: cfg!(target_os = "linux").then_some(socket) })
    }

    /// Its address.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// Reserves `count` consecutive ports on `addr`'s host.
    pub(super) fn reserve_run(addr: SocketAddr, count: u32) -> io::Result<Vec<Self>> {
        let attempt = || {
            let first = Self::reserve(SocketAddr::new(addr.ip(), 0))?;
            let start = first.addr.port();
            let mut run = vec![first];
            for port in (start..=u16::MAX).take(count as usize).skip(1) {
                let next = SocketAddr::new(addr.ip(), port);
                // Without `SO_REUSEADDR` this fails on a port that another has only reserved.
                new_socket(next)?.bind(next)?;
                run.push(Self::reserve(next)?);
            }
            if run.len() < count as usize { Err(io::ErrorKind::AddrInUse.into()) } else { Ok(run) }
        };
        (0..100).find_map(|_| attempt().ok()).map_or_else(attempt, Ok)
    }

    /// Listens, with a backlog that takes a burst. It must be called inside a runtime.
    pub(super) fn listen(&self) -> io::Result<tokio::net::TcpListener> {
        bound_socket(self.addr)?.listen(4096)
    }

    pub(super) fn listen_std(&self) -> io::Result<TcpListener> {
        self.listen()?.into_std()
    }
}

fn new_socket(addr: SocketAddr) -> io::Result<TcpSocket> {
    if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
}

fn bound_socket(addr: SocketAddr) -> io::Result<TcpSocket> {
    let socket = new_socket(addr)?;
    socket.set_reuseaddr(true)?;
    socket.bind(addr)?;
    Ok(socket)
}
