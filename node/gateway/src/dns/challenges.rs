//! The name server for `_acme-challenge` names that are delegated to the nodes. It is open to the
//! internet, so it answers nothing else, and forwards nothing.

use std::collections::BTreeMap;

use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, ResponseCode},
    rr::{
        Name, RData, Record, RecordType,
        rdata::{SOA, TXT},
    },
};

use super::upstream::Transport;

/// An order that follows another must not get its predecessor's text from a cache.
const TTL_SECONDS: u32 = 1;
const MAX_DATAGRAM_BYTES: u16 = 1232;

/// `records` are the texts of each name, which is in lower case and has no final dot.
pub fn answer(
    records: &BTreeMap<String, Vec<String>>,
    bytes: &[u8],
    transport: Transport,
) -> Option<Vec<u8>> {
    let request = Message::from_vec(bytes).ok()?;
    // Answering a response could start a loop between two servers.
    (request.metadata.message_type == MessageType::Query).then_some(())?;
    let [query] = &request.queries[..] else { return None };
    let texts = records.get(query.name().to_lowercase().to_ascii().trim_end_matches('.'));
    let texts = texts.filter(|_| request.metadata.op_code == OpCode::Query);

    let code = texts.map_or(ResponseCode::Refused, |_| ResponseCode::NoError);
    let mut response = Message::error_msg(request.metadata.id, request.metadata.op_code, code);
    response.metadata.recursion_desired = request.metadata.recursion_desired;
    response.add_query(query.clone());
    if request.edns.is_some() {
        let mut edns = Edns::new();
        edns.set_max_payload(MAX_DATAGRAM_BYTES);
        response.set_edns(edns);
    }
    let Some(texts) = texts else { return response.to_vec().ok() };

    // A resolver checks that the name comes back in the mixed case that it was sent in.
    let record = |data| Record::from_rdata(query.name().clone(), TTL_SECONDS, data);
    let soa = SOA::new(query.name().clone(), Name::root(), 1, 3600, 600, 86_400, TTL_SECONDS);
    response.metadata.authoritative = true;
    match query.query_type() {
        RecordType::TXT if !texts.is_empty() => {
            let texts = texts.iter().filter_map(|it| TXT::try_from(it.clone()).ok());
            response.add_answers(texts.map(RData::TXT).map(record))
        }
        RecordType::SOA => response.add_answer(record(RData::SOA(soa))),
        _ => response.add_authority(record(RData::SOA(soa))),
    };
    let bytes = response.to_vec().ok()?;
    match transport == Transport::Udp && bytes.len() > usize::from(request.max_payload()) {
        true => response.truncate().to_vec().ok(),
        false => Some(bytes),
    }
}
