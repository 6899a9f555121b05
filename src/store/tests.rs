//! The store on temporary folders. No test waits for time to pass: those that depend on it set the clock.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use rusqlite::Connection;
use tempfile::tempdir;

use super::files::DATABASE_FILE;
use super::orphans::GRACE;
use super::*;

const LIMIT: usize = 1000;
const HAS_BLOBS: &str = "SELECT 1 FROM blobs";

fn try_open(path: &Path) -> Result<Store, StoreOpenError> {
    Store::open(StateDir::at(path)?, LIMIT)
}

fn open(path: &Path) -> Store {
    try_open(path).unwrap()
}

/// Waits until the store's thread has released the folder.
async fn close(store: Store) {
    let folder = fs::File::open(&store.path).unwrap();
    drop(store);
    tokio::task::spawn_blocking(move || folder.lock().unwrap()).await.unwrap();
}

fn fatal_error(path: &Path) -> String {
    match try_open(path) {
        Err(StoreOpenError::Fatal(cause)) => cause,
        other => panic!("{:?}", other.map(|store| store.id)),
    }
}

/// Blocks the store's thread until the result is dropped, so that the jobs queued meanwhile form one group.
async fn pause(store: &Store) -> std::sync::mpsc::Sender<()> {
    let ((started, has_started), (resume, resumed)) = (oneshot::channel(), std::sync::mpsc::channel());
    drop(store.run(move |_| {
        started.send(()).unwrap();
        Ok(resumed.recv())
    }));
    has_started.await.unwrap();
    resume
}

fn fail(tx: &mut Tx) -> SqlResult<usize> {
    tx.execute("DELETE FROM no_such_table", [])
}

fn bytes(bytes: i64) -> AccountTotals {
    AccountTotals { bytes, ..AccountTotals::default() }
}

async fn put(store: &Store, data: &[u8]) -> i64 {
    let data = data.to_vec();
    store.run(move |tx| tx.put_blob(&data)).await.unwrap()
}

async fn blobs(store: &Store) -> Vec<String> {
    let read = "SELECT CAST(data AS TEXT) FROM blobs ORDER BY id";
    store.run(move |tx| tx.query_rows(read, [], |row| row.get(0))).await.unwrap()
}

/// Accepts `size` bytes for `account`, as the outbox does for a message.
async fn admit(store: &Store, account: &'static str, size: i64) -> Result<()> {
    let admit = move |tx: &mut Tx| {
        Ok(tx.ensure_files_and_space([account], size).map(|()| tx.add_to_totals(account, bytes(size))))
    };
    store.run(admit).await?
}

async fn set_reclaim(store: &Store, reclaim: transaction::Reclaim) {
    store.run(move |tx| Ok(tx.reclaim.replace(reclaim))).await.unwrap();
}

#[tokio::test]
async fn what_was_committed_is_there_after_a_restart() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    let id = store.id;
    put(&store, b"kept").await;
    admit(&store, "a", 10).await.unwrap();
    close(store).await;

    let store = open(folder.path());
    assert_eq!(store.id, id);
    assert_eq!(blobs(&store).await, ["kept"]);
    assert_eq!(store.totals(), [("a".into(), bytes(10))]);
}

#[tokio::test]
async fn jobs_run_in_order_even_if_nobody_waits_for_them() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    for data in ["1", "2", "3"] {
        drop(store.run(move |tx| tx.put_blob(data.as_bytes())));
    }
    assert_eq!(blobs(&store).await, ["1", "2", "3"]);
}

#[tokio::test]
async fn waiting_jobs_share_a_commit_and_their_effects_follow_it_in_order() {
    let folder = tempdir().unwrap();
    let (store, events) = (open(folder.path()), Arc::new(Mutex::new(Vec::new())));
    let job = |number: u32| {
        let (events, shared) = (events.clone(), store.shared.clone());
        store.run(move |tx| {
            events.lock().push(format!("job {number} sees {} accounts", shared.totals.lock().len()));
            tx.add_to_totals(&number.to_string(), bytes(1));
            tx.after_commit(move || {
                events.lock().push(format!("effect {number} sees {} accounts", shared.totals.lock().len()));
            });
            Ok(())
        })
    };
    let paused = pause(&store).await;
    let (_, last) = (job(1), job(2));
    drop(paused);
    last.await.unwrap();
    assert_eq!(
        *events.lock(),
        [
            "job 1 sees 0 accounts",
            "job 2 sees 0 accounts",
            "effect 1 sees 2 accounts",
            "effect 2 sees 2 accounts"
        ]
    );
}

#[tokio::test]
async fn a_failed_job_rolls_back_the_rows_totals_and_effects_of_its_group() {
    let folder = tempdir().unwrap();
    let (store, effects) = (open(folder.path()), Arc::new(AtomicUsize::new(0)));
    put(&store, b"earlier").await;
    let (paused, counter) = (pause(&store).await, effects.clone());
    let before = store.run(|tx| {
        tx.add_to_totals("a", bytes(LIMIT as i64));
        tx.after_commit(move || counter.store(1, SeqCst));
        tx.put_blob(b"before")
    });
    let (failing, after) = (store.run(fail), store.run(|tx| tx.put_blob(b"after")));
    drop(paused);

    assert!(failing.await.is_err());
    for error in [before.await.unwrap_err(), after.await.unwrap_err()] {
        assert_eq!(error.code, Code::StoreFull);
        assert!(error.detail.contains("no_such_table"), "{}", error.detail);
    }
    assert_eq!(blobs(&store).await, ["earlier"]);
    assert_eq!((store.totals(), effects.load(SeqCst)), (Vec::new(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_must_not_be_lost_is_retried_until_it_commits() {
    let folder = tempdir().unwrap();
    let (store, attempts) = (open(folder.path()), Arc::new(AtomicUsize::new(0)));
    let job = move |tx: &mut Tx| {
        let attempt = attempts.fetch_add(1, SeqCst) + 1;
        tx.put_blob(attempt.to_string().as_bytes())?;
        if attempt < 3 { fail(tx) } else { Ok(attempt) }
    };
    assert_eq!(store.run_until_committed(job).await, 3);
    assert_eq!(blobs(&store).await, ["3"]);
}

#[tokio::test]
async fn totals_add_up_by_account_and_an_empty_account_is_removed() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    for (account, bytes, unfinished, dead) in
        [("a", 10, 1, 0), ("b", 7, 1, 0), ("a", 5, -1, 1), ("b", -7, -1, 0)]
    {
        let add = move |tx: &mut Tx| {
            tx.add_to_totals(account, AccountTotals { bytes, unfinished, dead });
            Ok(())
        };
        store.run(add).await.unwrap();
    }
    let expected = [("a".to_owned(), AccountTotals { bytes: 15, unfinished: 0, dead: 1 })];
    assert_eq!(store.totals(), expected);
    close(store).await;
    assert_eq!(open(folder.path()).totals(), expected);
}

#[tokio::test]
async fn a_blob_reads_back_until_it_is_deleted_and_then_reads_as_empty() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    let id = put(&store, b"\0\xff\0").await;
    let read = move |tx: &mut Tx| Ok((tx.blob(id)?.to_vec(), tx.blob_size(id)?));
    assert_eq!(store.run(read).await.unwrap(), (b"\0\xff\0".to_vec(), 3));
    store.run(move |tx| tx.delete_blob(id)).await.unwrap();
    assert_eq!(store.run(read).await.unwrap(), (Vec::new(), 0));
}

#[tokio::test]
async fn the_clock_resumes_from_its_stored_time() {
    const HOUR: i64 = 3_600_000;
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    let an_hour_later = |tx: &mut Tx| {
        tx.now = HOUR;
        tx.put_blob(b"any write stores the clock")
    };
    store.run(an_hour_later).await.unwrap();
    close(store).await;
    assert!((HOUR..2 * HOUR).contains(&open(folder.path()).now()));
}

#[tokio::test]
async fn one_account_may_take_half_of_the_limit() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    admit(&store, "a", 500).await.unwrap();
    let error = admit(&store, "a", 1).await.unwrap_err();
    assert_eq!((error.code, error.key.as_deref()), (Code::StoreFull, Some("limits.store")));
    admit(&store, "b", 1).await.unwrap();
}

#[tokio::test]
async fn a_full_store_refuses_everyone_and_names_its_largest_account() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    for (account, size) in [("a", 300), ("b", 400), ("c", 300)] {
        admit(&store, account, size).await.unwrap();
    }
    let error = admit(&store, "d", 1).await.unwrap_err();
    assert!(error.detail.contains("`b` takes 400 bytes"), "{}", error.detail);
}

#[tokio::test]
async fn the_limit_counts_changes_that_are_not_committed_yet() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    let job = |tx: &mut Tx| {
        tx.add_to_totals("a", bytes(500));
        Ok(tx.ensure_space(["a"], 1))
    };
    assert!(store.run(job).await.unwrap().is_err());
}

#[tokio::test]
async fn a_full_store_reclaims_what_it_lacks_from_the_largest_account() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    set_reclaim(&store, |tx, account, wanted| {
        tx.add_to_totals(account, bytes(-wanted));
        Ok(wanted)
    })
    .await;
    for (account, size) in [("a", 400), ("b", 500), ("c", 150)] {
        admit(&store, account, size).await.unwrap();
    }
    assert_eq!(Vec::from_iter(store.totals().iter().map(|(_, totals)| totals.bytes)), [400, 450, 150]);
}

#[tokio::test]
async fn an_error_while_reclaiming_rolls_the_transaction_back() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    set_reclaim(&store, |tx, _, _| {
        tx.put_blob(b"half done")?;
        fail(tx).map(|_| 0)
    })
    .await;
    admit(&store, "a", 500).await.unwrap();
    assert!(admit(&store, "a", 1).await.is_err());
    assert!(blobs(&store).await.is_empty());
}

#[tokio::test]
async fn a_newer_format_is_refused_and_left_untouched() {
    let folder = tempdir().unwrap();
    let file = folder.path().join(DATABASE_FILE);
    close(open(folder.path())).await;
    Connection::open(&file).unwrap().pragma_update(None, "user_version", 2).unwrap();
    let before = fs::read(&file).unwrap();
    assert!(fatal_error(folder.path()).contains("has format 2"));
    assert_eq!(fs::read(&file).unwrap(), before);
}

#[tokio::test]
async fn a_damaged_file_and_another_programs_database_are_refused() {
    let (damaged, foreign) = (tempdir().unwrap(), tempdir().unwrap());
    fs::write(damaged.path().join(DATABASE_FILE), [7; 4096]).unwrap();
    assert!(fatal_error(damaged.path()).contains("is damaged"));
    Connection::open(foreign.path().join(DATABASE_FILE))
        .unwrap()
        .execute_batch("CREATE TABLE t (c)")
        .unwrap();
    assert!(fatal_error(foreign.path()).contains("is not a sidecar's"));
}

#[tokio::test]
async fn a_log_without_its_database_is_refused_and_kept() {
    let folder = tempdir().unwrap();
    let log = folder.path().join("store.db-wal");
    fs::write(&log, "frames").unwrap();
    assert!(fatal_error(folder.path()).contains("its log is there"));
    assert_eq!(fs::read(log).unwrap(), b"frames");
}

#[tokio::test]
async fn a_folder_is_locked_while_its_store_is_open() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    assert!(fatal_error(folder.path()).contains("another sidecar is using"));
    close(store).await;
    open(folder.path());
}

#[tokio::test]
async fn new_messages_are_refused_once_a_file_of_the_store_is_gone() {
    for file in [DATABASE_FILE, "store.db-wal"] {
        let folder = tempdir().unwrap();
        let store = open(folder.path());
        admit(&store, "a", 1).await.unwrap();
        fs::remove_file(folder.path().join(file)).unwrap();
        assert_eq!(admit(&store, "a", 1).await.unwrap_err().code, Code::NotDurable, "{file}");
    }
}

#[tokio::test]
async fn a_new_store_replaces_only_the_one_that_was_at_its_path() {
    let home = tempdir().unwrap();
    let (path, other) = (home.path().join("0"), open(&home.path().join("1")));
    let store = open(&path);
    let old = store.id;
    close(store).await;
    fs::remove_dir_all(&path).unwrap();
    let new = open(&path).id;
    assert_eq!([old, new, other.id].map(|id| new.replaces(id)), [true, false, false]);
}

/// Scans once now, and once when the grace period has passed.
fn claim_after_grace(store: &Store) -> Vec<OrphanStore> {
    let (mut scanner, start) = (store.orphans(), Instant::now());
    assert!(scanner.claim_at(HAS_BLOBS, start).unwrap().is_empty());
    assert!(scanner.claim_at(HAS_BLOBS, start + GRACE / 2).unwrap().is_empty());
    scanner.claim_at(HAS_BLOBS, start + GRACE).unwrap()
}

#[tokio::test]
async fn an_orphan_is_claimed_after_the_grace_period_and_stays_claimed_until_it_is_discarded() {
    let home = tempdir().unwrap();
    let (store, stopped) = (open(&home.path().join("0")), open(&home.path().join("1")));
    let (id, blob) = (stopped.id, put(&stopped, b"unsent").await);
    close(stopped).await;

    let orphans = claim_after_grace(&store);
    assert_eq!((orphans[0].id, orphans[0].blob(blob).unwrap()), (id, b"unsent".to_vec()));
    assert!(!home.path().join("1").exists());
    drop(orphans);

    // A new scanner, as after a crash in the middle of the merge.
    let mut scanner = store.orphans();
    assert_eq!(scanner.claim(HAS_BLOBS).unwrap()[0].id, id);
    scanner.discard().unwrap();
    assert!(scanner.claim(HAS_BLOBS).unwrap().is_empty());
}

#[tokio::test]
async fn a_store_that_is_in_use_or_has_no_work_is_not_claimed() {
    let home = tempdir().unwrap();
    let [store, running, empty] = ["0", "1", "2"].map(|name| open(&home.path().join(name)));
    put(&running, b"unsent").await;
    close(empty).await;
    assert!(claim_after_grace(&store).is_empty());
}

#[tokio::test]
async fn compaction_erases_deleted_data_and_shrinks_the_files() {
    let folder = tempdir().unwrap();
    let store = open(folder.path());
    let id = put(&store, &b"secret".repeat(400_000)).await;
    put(&store, b"kept").await;
    store.run(move |tx| tx.delete_blob(id)).await.unwrap();
    store.compact().await;

    let files =
        [DATABASE_FILE, "store.db-wal"].map(|file| fs::read(folder.path().join(file)).unwrap()).concat();
    assert!(files.len() < 1 << 20, "{}", files.len());
    assert!(!files.windows(6).any(|window| window == b"secret"));
    assert_eq!(blobs(&store).await, ["kept"]);
}
