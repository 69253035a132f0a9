# Builds the release for every change, and publishes it for a tag such as v0.1.0.
name: release

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  dist:
    runs-on: ubuntu-24.04
    # The image of the Dockerfile. Its glibc is older than the runner's, so the plugin runs on more systems.
    container: docker.io/library/rust:1.95-bookworm
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - name: Install the cross compiler
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends crossbuild-essential-arm64
          rustup target add aarch64-unknown-linux-gnu
      - run: cargo test --workspace --locked
      - name: Build
        run: |
          cargo xtask dist --arch amd64,arm64 \
            --registry "ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" \
            --url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist

  publish:
    if: github.ref_type == 'tag'
    needs: dist
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - name: Push the images
        # If the tag differs from the crate version, no archive matches and nothing is published.
        run: |
          version=${GITHUB_REF_NAME#v}
          skopeo login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          for image in palisade-agent palisade-controller; do
            skopeo copy --all "oci-archive:$image-$version.oci.tar" \
              "docker://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/$image:$version"
          done
      - name: Publish the files
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*
