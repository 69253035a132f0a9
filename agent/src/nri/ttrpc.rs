//! NRI's framing: ttrpc messages on two streams, multiplexed over one socket.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::codec::{Decoder, Encoder};

/// The stream on which the runtime calls the plugin.
pub const PLUGIN: u32 = 1;
/// The stream on which the plugin calls the runtime.
pub const RUNTIME: u32 = 2;

/// The [`Message::kind`] of a request.
pub const REQUEST: u8 = 1;
/// The [`Message::kind`] of a response.
pub const RESPONSE: u8 = 2;

/// A frame has a stream and a length; a message has a length, a call id, a kind and flags.
const FRAME_HEADER_BYTES: usize = 8;
const MESSAGE_HEADER_BYTES: usize = 10;

/// The message size limit of ttrpc.
const MAX_MESSAGE_BYTES: usize = MESSAGE_HEADER_BYTES + (4 << 20);

/// The runtime reads each frame into a buffer of this size.
const MAX_OUTGOING_FRAME_BYTES: usize = 4096;

/// Enough capacity for a call about one container. An empty buffer would take a dozen reads to grow
/// to this size.
const INITIAL_BUFFER_BYTES: usize = 16 << 10;

/// One ttrpc request or response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// [`PLUGIN`] or [`RUNTIME`].
    pub stream: u32,
    /// The call ID, which a response copies from its request.
    pub call: u32,
    /// [`REQUEST`] or [`RESPONSE`].
    pub kind: u8,
    /// The encoded Protobuf message.
    pub body: Bytes,
}

/// Converts between a socket's bytes and [`Message`]s.
#[derive(Default)]
pub struct Codec {
    /// The received bytes of each stream that do not form a complete message yet.
    streams: [BytesMut; 2],
}

impl Decoder for Codec {
    type Item = Message;
    type Error = io::Error;

    fn decode(&mut self, socket: &mut BytesMut) -> io::Result<Option<Message>> {
        loop {
            for (stream, buffer) in (PLUGIN..).zip(&mut self.streams) {
                if let Some(mut message) = take_frame(buffer, MESSAGE_HEADER_BYTES, 0)? {
                    let (_length, call, kind, _flags) =
                        (message.get_u32(), message.get_u32(), message.get_u8(), message.get_u8());
                    return Ok(Some(Message { stream, call, kind, body: message }));
                }
            }
            let Some(mut frame) = take_frame(socket, FRAME_HEADER_BYTES, 4)? else {
                return Ok(None);
            };
            let (stream, _length) = (frame.get_u32(), frame.get_u32());
            if !matches!(stream, PLUGIN | RUNTIME) {
                return Err(build_protocol_error(format!("a frame for unknown stream {stream}")));
            }
            self.streams[(stream - PLUGIN) as usize].extend_from_slice(&frame);
        }
    }
}

impl Encoder<Message> for Codec {
    type Error = io::Error;

    fn encode(&mut self, message: Message, socket: &mut BytesMut) -> io::Result<()> {
        let mut bytes = Vec::with_capacity(MESSAGE_HEADER_BYTES + message.body.len());
        bytes.put_u32(message.body.len() as u32);
        bytes.put_u32(message.call);
        bytes.put_slice(&[message.kind, 0]);
        bytes.put(message.body);
        for frame in bytes.chunks(MAX_OUTGOING_FRAME_BYTES) {
            socket.put_u32(message.stream);
            socket.put_u32(frame.len() as u32);
            socket.put_slice(frame);
        }
        Ok(())
    }
}

/// Removes a header and its payload from `buffer` once both are complete. The payload's length is
/// at the offset `length_offset`.
fn take_frame(
    buffer: &mut BytesMut,
    header: usize,
    length_offset: usize,
) -> io::Result<Option<Bytes>> {
    let Some(mut length) = buffer.get(length_offset..length_offset + 4) else { return Ok(None) };
    let size = header + length.get_u32() as usize;
    if size > header + MAX_MESSAGE_BYTES {
        return Err(build_protocol_error(format!(
            "a message of {size} bytes, over the limit of {MAX_MESSAGE_BYTES}"
        )));
    }
    let frame = (buffer.len() >= size).then(|| buffer.split_to(size).freeze());
    if frame.is_some() && buffer.is_empty() {
        // The first synchronization is large, and its allocation would otherwise be kept.
        *buffer = BytesMut::with_capacity(INITIAL_BUFFER_BYTES);
    }
    Ok(frame)
}

fn build_protocol_error(description: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the runtime sent {description}"))
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    fn generate_message() -> impl Strategy<Value = Message> {
        (PLUGIN..=RUNTIME, any::<u32>(), REQUEST..=RESPONSE, 0..10_000usize, any::<u8>()).prop_map(
            |(stream, call, kind, size, byte)| Message {
                stream,
                call,
                kind,
                body: vec![byte; size].into(),
            },
        )
    }

    pub fn decode_all(bytes: &[u8], chunk_size: usize) -> io::Result<Vec<Message>> {
        let (mut codec, mut socket, mut messages) = (Codec::default(), BytesMut::new(), Vec::new());
        for chunk in bytes.chunks(chunk_size) {
            socket.put_slice(chunk);
            while let Some(message) = codec.decode(&mut socket)? {
                messages.push(message);
            }
        }
        Ok(messages)
    }

    #[test]
    fn rejects_oversized_frame_from_its_header() {
        assert!(decode_all(&[0, 0, 0, 1, 0xff, 0, 0, 0], 8).is_err());
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config(256))]

        #[test]
        fn messages_round_trip_for_any_chunk_size(messages in prop::collection::vec(generate_message(), 0..5), chunk_size in 1..6000usize) {
            let mut socket = BytesMut::new();
            for message in &messages {
                Codec::default().encode(message.clone(), &mut socket).unwrap();
            }
            prop_assert_eq!(decode_all(&socket, chunk_size).unwrap(), messages);
        }

        #[test]
        fn random_input_fails_or_decodes_within_its_length(
            random_bytes in prop::collection::vec(prop_oneof![8 => Just(0u8), 3 => 1..24u8, 1 => any::<u8>()], 0..200),
        ) {
            let framed = [&[0, 0, 0, 1, 0, 0, 0, (random_bytes.len() / 2) as u8], &random_bytes[..]].concat();
            if let Ok(messages) = decode_all(&framed, 7) {
                prop_assert!(messages.iter().map(|message| MESSAGE_HEADER_BYTES + message.body.len()).sum::<usize>() <= random_bytes.len());
            }
        }
    }
}
