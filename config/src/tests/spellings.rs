//! A file as people save it gives the same result.

use super::*;
use crate::{EngineKind, from_backends};

const PLAIN: &str = "\
providers:
  models:
    - name: café
      backend_refs:
        - endpoint: 10.0.0.5:8000
          engine: vllm
          weight: 2
        - endpoint: 10.0.0.6:8000
          engine: vllm
          weight: 2
";

fn indented(text: &str, by: usize) -> String {
    text.lines().map(|line| format!("{:by$}{line}\n", "")).collect()
}

#[test]
fn encodings_and_line_ends_do_not_matter() {
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{PLAIN}").encode_utf16().flat_map(bytes).collect::<Vec<u8>>()
    };
    for bytes in [
        format!("\u{feff}{PLAIN}").into_bytes(),
        PLAIN.replace('\n', "\r\n").into_bytes(),
        PLAIN.replace('\n', "\r").into_bytes(),
        PLAIN.replace('\n', "  \n").into_bytes(),
        PLAIN.replace(' ', "\u{a0}").into_bytes(),
        PLAIN.replace("vllm", "ｖＬＬＭ").into_bytes(),
        PLAIN.trim_end().into(),
        [b"# caf\xe9\n", PLAIN.as_bytes()].concat(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(Memory::default().load(bytes).unwrap(), loaded(PLAIN));
    }
}

#[test]
fn wrappers_anchors_and_json_do_not_matter() {
    let map = format!(
        "kind: ConfigMap\ndata:\n  tools.json: '{{'\n  config.yaml: |\n{}",
        indented(PLAIN, 4)
    );
    for text in [
        format!("image:\n  tag: latest\nconfig:\n{}", indented(PLAIN, 2)),
        format!("kind: Namespace\n---\n{map}---\nkind: Service\n"),
        map,
        format!("---\n{PLAIN}...\n"),
        "x-ref: &ref {engine: vllm, weight: 9}\nx-two: &two {weight: 2}\nproviders:\n  models:\n  \
            - name: café\n    backend_refs:\n    - {<<: [*two, *ref], endpoint: 10.0.0.5:8000}\n    \
            - {weight: 2, <<: *ref, endpoint: 10.0.0.6:8000}\n"
            .into(),
        r#"{"providers": {"models": [{"name": "caf\u00e9", "backend_refs": [
            {"endpoint": "10.0.0.5:8000", "engine": "vLLM", "weight": "2", "role": null},
            {"endpoint": "10.0.0.6:8000", "engine": "VLLM", "weight": 2.0}]}]}}"#
            .into(),
    ] {
        assert_eq!(loaded(&text), loaded(PLAIN), "{text}");
    }
}

#[test]
fn an_address_has_one_spelling() {
    for (written, canonical) in [
        ("http://10.0.0.5:8000/", "10.0.0.5:8000"),
        ("HTTP://10.0.0.5:8000/v1", "10.0.0.5:8000"),
        (" 10.0.0.5:08000/v1/ ", "10.0.0.5:8000"),
        ("10.0.0.5:8000/v1/chat/completions", "10.0.0.5:8000"),
        ("10.0.0.5:\"8000\"", "10.0.0.5:8000"),
        ("[::ffff:10.0.0.5]:8000", "10.0.0.5:8000"),
        ("[0:0:0:0:0:0:0:1]:8001", "[::1]:8001"),
        ("fd00::A", "[fd00::a]:80"),
        ("0.0.0.0:8000", "127.0.0.1:8000"),
        ("GPU_1.Example", "gpu_1.example:80"),
        ("https://gpu.example", "gpu.example:443"),
    ] {
        let refs = [format!("endpoint: '{written}'"), format!("endpoint: '{canonical}'")];
        let config = loaded(&with_refs(&[&refs[0], &refs[1]]));
        assert_eq!(addresses(&config), [canonical]);
        assert_has(&config.models[0].skipped[0].why, &["the same address as `backend-1`"]);
        assert_eq!(
            addresses(&from_backends(&[written.into(), canonical.into()]).unwrap()),
            [canonical]
        );
    }
}

#[test]
fn engine_names_match_without_case_or_punctuation() {
    for (written, engine) in [
        ("SGLang", EngineKind::Sglang),
        ("ATOM", EngineKind::Atom),
        ("TensorRT-LLM", EngineKind::TensorRtLlm),
        ("trtllm", EngineKind::TensorRtLlm),
        ("Triton", EngineKind::Triton),
        ("llama_cpp", EngineKind::LlamaCpp),
        ("openai", EngineKind::OpenAi),
    ] {
        assert_eq!(backend(&format!("endpoint: a:1, engine: {written}")).engine, Some(engine));
        assert_eq!(
            backend(&format!("endpoint: a:1, engine: {}", engine.as_str())).engine,
            Some(engine)
        );
    }
}

#[test]
fn a_name_that_looks_like_another_type_stays_as_written() {
    for name in ["3.10", "007", "no", "1e3", "2024-01-02"] {
        assert_eq!(loaded(&PLAIN.replace("café", name)).models[0].name, name);
    }
}

#[test]
fn backends_from_the_command_line_make_one_catch_all_model() {
    let config = from_backends(&["127.0.0.1:1".into(), "https://gpu.example/v1".into()]).unwrap();
    let [model] = &config.models[..] else { panic!("{config:?}") };
    assert_eq!((model.name.as_str(), model.catch_all), ("default", true));
    assert_eq!(model.backends.iter().map(|it| it.tls.is_some()).collect::<Vec<_>>(), [false, true]);
    let error = from_backends(&["127.0.0.1:99999".into()]).unwrap_err();
    assert_has(&error.to_string(), &["--backend", "127.0.0.1:99999", "1 to 65535"]);
    assert!(from_backends(&[]).is_err());
}
