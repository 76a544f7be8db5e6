//! The released filter beside today's agent and filter. `make test-compat` builds it.

use warmroute_sim::replica::Hold;
use warmroute_tests::harness::*;

use crate::support::*;

#[tokio::test]
#[ignore = "`make test-compat` runs it"]
async fn the_released_filter_routes_with_todays_agent_and_hands_over_to_todays() {
    let path = std::env::var("RELEASED_FILTER").expect("RELEASED_FILTER names the module");
    let (released, folder) = (std::fs::read(path).unwrap(), Folder::default());
    let file = folder.write("filter.wasm", &released);
    let fleet = replicas::<3>();
    let gateway = Gateway::up_with(config(&fleet), &["--filter", &file]).await;
    until_running(&gateway, &released).await;
    gateway.until_fresh().await;

    let prompts = || (0..6).map(|seed| chat(&text(seed, 16_000)));
    let homes = gateway.ok_each(prompts()).await;
    let prompts_go_home = async || {
        for (home, again) in homes.iter().zip(gateway.ok_each(prompts()).await) {
            assert_eq!((again.served_by(), again.reason()), (home.served_by(), "prefix_affinity"));
        }
    };
    prompts_go_home().await;
    let stream = gateway.open(chat("across the swap").held(Hold::Decode)).await;
    let holder = fleet.iter().find(|replica| stream.reply.is_from(replica)).unwrap();
    gateway.admin().until_in_flight(holder.addr(), 1).await;

    let today = built_in_module();
    under_load(&gateway, async {
        folder.write("filter.wasm", &today);
        until_running(&gateway, &today).await;
    })
    .await;
    prompts_go_home().await;
    gateway.admin().until_in_flight(holder.addr(), 1).await;
    holder.release();
    assert!(stream.finish().await.body.ends_with("data: [DONE]\n\n"));
    gateway.admin().until_idle().await;
    assert_eq!(gateway.filter_stat("sharing_failures").await, 0);
}
