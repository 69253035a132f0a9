//! Generates the gRPC client and server from `proto/`, with no `protoc` needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    #[cfg(feature = "grpc")]
    tonic_prost_build::configure()
        .btree_map(".")
        .compile_fds(protox::compile(["runtime.proto"], ["proto"])?)?;
    Ok(())
}
