//! A node may refuse a request and hang up while its body is still being sent.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A stream whose writes stall instead of failing. On a failed write hyper would give up without
/// reading the refusal. This way it reads the refusal, or else the end of the stream.
pub struct ReadToTheEnd<S>(pub S);

fn stall<T>(written: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
    if matches!(written, Poll::Ready(Err(_))) { Poll::Pending } else { written }
}

impl<S: AsyncRead + Unpin> AsyncRead for ReadToTheEnd<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ReadToTheEnd<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        stall(Pin::new(&mut self.0).poll_write(context, bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        stall(Pin::new(&mut self.0).poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        net::Shutdown,
        os::unix::net::UnixListener,
        time::Duration,
    };

    use crate::client::{Client, Method};

    #[tokio::test]
    async fn an_answer_is_read_though_the_body_could_not_be_sent() {
        let directory = tempfile::tempdir().unwrap();
        let (listener, client) = (
            UnixListener::bind(directory.path().join("s")).unwrap(),
            Client::at(directory.path().join("s")),
        );
        let node = std::thread::spawn(move || {
            for answer in ["HTTP/1.1 409 Conflict\r\ncontent-length: 2\r\n\r\nno", ""] {
                let (mut stream, _) = listener.accept().unwrap();
                stream.read_exact(&mut [0]).unwrap();
                stream.shutdown(Shutdown::Read).unwrap();
                let _ = std::io::copy(&mut stream, &mut std::io::sink());
                // The test holds without this pause, which only lets the write fail first.
                std::thread::sleep(Duration::from_millis(50));
                stream.write_all(answer.as_bytes()).unwrap();
            }
        });
        for said in ["409 Conflict: no", "hung up"] {
            let error = client.send(Method::POST, "x", vec![0; 8 << 20]).await.unwrap_err();
            assert!(error.to_string().contains(said), "{error:#}");
        }
        node.join().unwrap();
    }
}
