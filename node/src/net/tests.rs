use mesh_wire::peer::{CloseSession, Gossip};
use tokio::{runtime::Builder, sync::oneshot};

use super::*;

const LIMIT: Duration = Duration::from_secs(60);

/// It answers every call with `()`.
fn node() -> Arc<Net> {
    let key = Keypair::generate_ed25519();
    let listener = Tcp.listen(&key, ([127, 0, 0, 1], 0).into()).unwrap();
    let transfers = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let transfers = Box::leak(Box::new(transfers)).handle().clone();
    let net = Net::new(Arc::new(Tcp), &key, listener.address, transfers).unwrap();
    let answer = |_, _| async { Some(reply::<Gossip>(())) }.boxed();
    net.serve(listener, Box::new(answer), Box::new(|_| unreachable!()));
    net
}

/// Blocks the runtime's thread until the returned sender is dropped.
async fn occupy(runtime: &Handle) -> std::sync::mpsc::Sender<()> {
    let ((began, has_begun), (release, released)) =
        (oneshot::channel(), std::sync::mpsc::channel());
    runtime.spawn(async move {
        began.send(()).unwrap();
        released.recv()
    });
    has_begun.await.unwrap();
    release
}

#[tokio::test]
async fn at_both_ends_a_transfer_is_carried_by_another_thread_than_gossip() {
    let nodes = [node(), node()];
    let member = |it: &Arc<Net>| (it.me, Member { key: it.key.to_vec(), address: it.address });
    let roster = Roster { members: nodes.iter().map(member).collect(), ..Roster::default() };
    nodes.iter().for_each(|it| it.learn(roster.clone()));
    let [from, to] = &nodes;
    let transfer = || from.call(to.me, CloseSession { session: 1 }, LIMIT).boxed();
    transfer().await.unwrap();

    for end in &nodes {
        let occupied = occupy(&end.transfers).await;
        let mut waiting = transfer();
        for _ in 0..10 {
            assert!(futures::poll!(&mut waiting).is_pending());
            from.call(to.me, Gossip { packet: Default::default() }, LIMIT).await.unwrap();
        }
        drop(occupied);
        waiting.await.unwrap();
    }
}
