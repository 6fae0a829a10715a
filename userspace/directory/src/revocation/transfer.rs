//! How a list gets from a directory to a host: an index of the lists, and then each in parts.

use crate::RevocationList;
use crate::resolver::Source;
use crate::{Answer, MAX_MESSAGE, Question, Resolver, UNKNOWN_QUESTION};
use minimalt_proto::Identity;
use std::sync::Arc;

/// An authority, and its list's number.
const ENTRY_LEN: usize = 40;

#[cfg(feature = "server")]
pub(crate) fn index(lists: &[Arc<RevocationList>]) -> Answer {
    let entry = |list: &Arc<RevocationList>| {
        [&list.authority().0[..], &list.number().to_be_bytes()].concat()
    };
    Answer::Revocations(lists.iter().flat_map(entry).collect())
}

/// Every part but the last is [`MAX_MESSAGE`] long.
#[cfg(feature = "server")]
pub(crate) fn part(lists: &[Arc<RevocationList>], authority: Identity, offset: u32) -> Answer {
    let list = lists.iter().find(|list| list.authority() == authority);
    match list.and_then(|list| list.encoded().get(offset as usize..)) {
        Some(rest) => Answer::Revocations(rest[..rest.len().min(MAX_MESSAGE)].into()),
        None => Answer::Failed("it has no such list".into()),
    }
}

async fn ask(
    resolver: &Arc<Resolver>,
    source: &Source,
    question: Question,
) -> Result<Arc<[u8]>, String> {
    match resolver.ask(source, None, question).await.map_err(|refusal| refusal.explanation)? {
        Answer::Revocations(bytes) => Ok(bytes),
        // A directory that is too old to know the question has no lists.
        Answer::Failed(why) if why == UNKNOWN_QUESTION => Ok(Arc::default()),
        Answer::Failed(why) => Err(why),
        _ => Err("it does not speak as a directory does".into()),
    }
}

/// Each authority that the directory has a list of, with its number.
pub(super) async fn fetch_index(
    resolver: &Arc<Resolver>,
    source: &Source,
) -> Result<Vec<(Identity, u64)>, String> {
    let bytes = ask(resolver, source, Question::RequestRevocations).await?;
    let read = |entry: &[u8; ENTRY_LEN]| {
        Some((Identity(*entry.first_chunk()?), u64::from_be_bytes(*entry.last_chunk()?)))
    };
    Ok(bytes.as_chunks().0.iter().filter_map(read).collect())
}

/// A list that changes between two parts fails its signature, and is fetched again later.
pub(super) async fn fetch(
    resolver: &Arc<Resolver>,
    source: &Source,
    authority: Identity,
) -> Result<RevocationList, String> {
    let mut bytes = Vec::new();
    while bytes.len() <= RevocationList::MAX_LEN {
        let question = Question::RequestRevocationPart(authority, bytes.len() as u32);
        let part = ask(resolver, source, question).await?;
        bytes.extend_from_slice(&part);
        if part.len() < MAX_MESSAGE {
            break;
        }
    }
    RevocationList::decode(&bytes).map_err(|_| "the signature of its list does not hold".into())
}
