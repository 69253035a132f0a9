//! Compares the agent's incremental ttrpc decoder with a reference decoder, and checks that the
//! decoded messages survive a round trip through the encoder.
//!
//! The first input byte is the size of each socket read, minus one. The rest is the socket's data.

#![no_main]

#[allow(dead_code, reason = "the target calls only the codec")]
#[path = "../../agent/src/nri/ttrpc.rs"]
mod ttrpc;

use bytes::{Bytes, BytesMut};
use libfuzzer_sys::fuzz_target;
use tokio_util::codec::{Decoder, Encoder};
use ttrpc::{Codec, Message};

/// The largest value of a length field: ttrpc's size limit plus a message header.
const MAX_LENGTH: usize = (4 << 20) + 10;

/// The decoded messages, and whether a protocol error followed them.
type Decoded = (Vec<Message>, bool);

fuzz_target!(|input: &[u8]| {
    let Some((&read_size, data)) = input.split_first() else { return };
    let read_size = usize::from(read_size) + 1;
    let decoded = decode_incrementally(data, read_size);
    assert_eq!(decoded, decode_with_reference(data));

    let mut encoded = BytesMut::new();
    for message in &decoded.0 {
        Codec::default().encode(message.clone(), &mut encoded).expect("encoding cannot fail");
    }
    assert_eq!(decode_incrementally(&encoded, read_size), (decoded.0, false));
});

fn decode_incrementally(data: &[u8], read_size: usize) -> Decoded {
    let (mut codec, mut socket, mut messages) = (Codec::default(), BytesMut::new(), Vec::new());
    for chunk in data.chunks(read_size) {
        socket.extend_from_slice(chunk);
        loop {
            match codec.decode(&mut socket) {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(_) => return (messages, true),
            }
        }
    }
    (messages, false)
}

/// A frame is a stream ID, a length and a payload. The payloads of a stream form its messages, each
/// of which is a length, a call ID, a kind byte, a flags byte and a body.
fn decode_with_reference(mut data: &[u8]) -> Decoded {
    let (mut streams, mut messages) = ([Vec::new(), Vec::new()], Vec::new());
    while let Some(header) = data.split_off(..8) {
        let (stream, frame_len) = (read_u32(header), read_u32(&header[4..]) as usize);
        let Some(payload) = data.split_off(..frame_len) else {
            return (messages, frame_len > MAX_LENGTH);
        };
        if !matches!(stream, 1 | 2) || frame_len > MAX_LENGTH {
            return (messages, true);
        }
        let buffer = &mut streams[stream as usize - 1];
        buffer.extend_from_slice(payload);
        while buffer.len() >= 4 {
            let body_len = read_u32(buffer) as usize;
            if body_len > MAX_LENGTH {
                return (messages, true);
            }
            let Some(body) = buffer.get(10..10 + body_len).map(Bytes::copy_from_slice) else {
                break;
            };
            messages.push(Message { stream, call: read_u32(&buffer[4..]), kind: buffer[8], body });
            buffer.drain(..10 + body_len);
        }
    }
    (messages, false)
}

fn read_u32(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(*bytes.first_chunk().expect("the caller checked the length"))
}
