//! The History Server client, against a mock on loopback. `.ci/history-server` covers Spark's own server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

use crate::log_fixtures::{LogSpec, create_zip};
use crate::support::{Sandbox, assert_contains};

const TOKEN: &str = "MADEUP.token";
const LIST_PATH: &str = "/api/v1/applications";

enum Reply {
    Body(Vec<u8>),
    /// Its body echoes the token, as a gateway's error page can.
    Status(u16),
    Redirect(String),
    /// These bytes, and then the end of the connection.
    Raw(&'static str),
    /// These bytes, and then nothing until the client closes the connection.
    Stall(&'static str),
}

/// The path and the `Authorization` header of a request.
type Request = (String, Option<String>);

struct MockServer {
    url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl MockServer {
    /// `route` receives a path and the number of earlier requests for it.
    fn start(route: impl Fn(&str, usize) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::<Request>::new()));
        let server = Self { url, requests: Arc::clone(&requests) };
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let request = read_request(&stream);
                let mut requests = requests.lock().unwrap();
                let reply = route(&request.0, requests.iter().filter(|(path, _)| *path == request.0).count());
                requests.push(request);
                thread::spawn(move || send_reply(stream, reply));
            }
        });
        server
    }

    fn list_paths(&self) -> Vec<String> {
        self.requests.lock().unwrap().iter().map(|(path, _)| path.clone()).collect()
    }

    fn list_authorizations(&self) -> Vec<Option<String>> {
        self.requests.lock().unwrap().iter().map(|(_, authorization)| authorization.clone()).collect()
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let mut reader = BufReader::new(stream);
    // A TLS handshake has no line end to wait for.
    if !reader.fill_buf().unwrap().starts_with(b"GET ") {
        return Request::default();
    }
    let lines = Vec::from_iter(reader.lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
    let mut headers = lines.iter().filter_map(|line| line.split_once(": "));
    let authorization = headers.find(|(name, _)| name.eq_ignore_ascii_case("authorization"));
    (lines[0].split(' ').nth(1).unwrap().to_owned(), authorization.map(|(_, value)| value.to_owned()))
}

fn send_reply(mut stream: TcpStream, reply: Reply) -> std::io::Result<()> {
    let (status, header, body) = match reply {
        Reply::Body(body) => (200, String::new(), body),
        Reply::Status(status) => (status, String::new(), TOKEN.into()),
        Reply::Redirect(location) => (302, format!("Location: {location}\r\n"), Vec::new()),
        Reply::Raw(text) => return stream.write_all(text.as_bytes()),
        Reply::Stall(text) => {
            return stream
                .write_all(text.as_bytes())
                .and_then(|()| stream.read_to_end(&mut Vec::new()))
                .map(drop);
        }
    };
    write!(
        stream,
        "HTTP/1.1 {status} Reason\r\nConnection: close\r\n{header}Content-Length: {}\r\n\r\n",
        body.len()
    )?;
    stream.write_all(&body)
}

fn create_json_reply(value: &Value) -> Reply {
    Reply::Body(value.to_string().into())
}

/// `app-1` has one attempt, the first attempt of `app-2` failed, and `app-3` has no log.
fn route_applications(path: &str, _: usize) -> Reply {
    let create_attempt = |id: Option<&str>, day: u32| json!({"attemptId": id, "startTime": format!("2027-01-0{day}T03:00:00.000GMT")});
    let applications = json!([
        {"id": "app-1", "name": "first", "attempts": [create_attempt(None, 1)]},
        {"id": "app-2", "name": "second", "attempts": [create_attempt(Some("2"), 3), create_attempt(Some("1"), 2)]},
        {"id": "app-3", "name": "third", "attempts": [create_attempt(None, 4)]},
    ]);
    let create_log_reply = |spec: LogSpec| Reply::Body(create_zip(spec.id, &spec.to_text()));
    match path.trim_prefix("/gateway").strip_prefix(LIST_PATH) {
        Some("") => create_json_reply(&applications),
        Some("/app-1") => create_json_reply(&applications[0]),
        Some("/app-2") => create_json_reply(&applications[1]),
        Some("/app-1/logs") => create_log_reply(LogSpec::new("app-1", "first", 1)),
        Some("/app-2/1/logs") => create_log_reply(LogSpec {
            fixture: "cases/logs/emr-exit-137.zstd",
            ..LogSpec::new("app-2", "second", 2)
        }),
        Some("/app-2/2/logs") => create_log_reply(LogSpec::new("app-2", "second", 3)),
        _ => Reply::Status(404),
    }
}

/// Runs with a token and `variables`. Returns standard output, or after an error standard error.
#[track_caller]
fn run_with_variables(exit_code: i32, arguments: &str, variables: &[(&str, &str)]) -> String {
    let sandbox = Sandbox::new();
    let mut command = sandbox.build_command(arguments);
    command
        .env("NO_PROXY", "127.0.0.1")
        .env("SPILLBENCH_HISTORY_TOKEN", TOKEN)
        .envs(variables.iter().copied());
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(exit_code), "{arguments}\n{stderr}");
    let files = crate::support::list_files(&sandbox.resolve_path("")).into_iter();
    let contents = files.map(|path| String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned());
    for text in contents.chain([stdout.clone(), stderr.clone()]) {
        assert!(!text.contains("MADEUP") && !text.contains("127.0.0.1"), "{text}");
    }
    if exit_code == 0 { stdout } else { stderr }
}

#[track_caller]
fn run_command(exit_code: i32, arguments: &str) -> String {
    run_with_variables(exit_code, arguments, &[])
}

#[track_caller]
fn run_inspect(arguments: &str) -> Value {
    serde_json::from_str(&run_command(0, &format!("inspect --json {arguments}"))).unwrap()
}

fn create_bearer() -> Option<String> {
    Some(format!("Bearer {TOKEN}"))
}

#[test]
fn ranks_last_attempt_of_each_application() {
    let server = MockServer::start(route_applications);
    let ranking = run_inspect(&server.url);
    let rows = ranking["applications"].as_array().unwrap();
    let rows = Vec::from_iter(rows.iter().map(|row| json!([row["id"], row["outcome"], row["start_time"]])));
    for expected in [
        json!(["app-1", "ok", "2027-01-01T03:00:00.000Z"]),
        json!(["app-2", "ok", "2027-01-03T03:00:00.000Z"]),
    ] {
        assert!(rows[..2].contains(&expected), "{rows:?}");
    }
    assert_eq!(rows[2..], [json!(["app-3", "unreadable", "2027-01-04T03:00:00.000Z"])]);
    assert_contains(ranking["applications"][2]["note"].as_str().unwrap(), &["404"]);
    assert_eq!(server.list_authorizations(), vec![create_bearer(); 4]);
    assert_contains(&run_command(0, &format!("report {} --out page", server.url)), &["index.html"]);
}

#[test]
fn filter_downloads_only_selected_logs() {
    for flags in ["--name FIRST", "--until 2027-01-02"] {
        let server = MockServer::start(route_applications);
        assert_eq!(run_inspect(&format!("{} {flags}", server.url))["excluded_count"], 2);
        assert_eq!(server.list_paths(), [LIST_PATH, "/api/v1/applications/app-1/logs"]);
    }
}

#[test]
fn empty_list_is_an_empty_ranking() {
    let server = MockServer::start(|_, _| create_json_reply(&json!([])));
    assert_eq!(run_inspect(&server.url)["applications"], json!([]));
    assert_eq!(run_command(0, &format!("inspect {}", server.url)), "No applications were found.\n");
    assert_eq!(run_command(0, &format!("inspect --csv {}", server.url)).lines().count(), 1);
    run_command(0, &format!("report {} --out page", server.url));
}

#[test]
fn url_selects_application_and_attempt() {
    let server = MockServer::start(route_applications);
    for (path, id, outcome, attempt_note_count) in [
        ("/history/app-1", "app-1", "ok", 0),
        ("/gateway/history/app-1/stages/stage/?id=3&token=MADEUP#tasks", "app-1", "ok", 0),
        ("/api/v1/applications/app-1/logs", "app-1", "ok", 0),
        ("/history/app-2/jobs/", "app-2", "ok", 1),
        ("/history/app-2/1/jobs/", "app-2", "oom_heap", 0),
        ("/api/v1/applications/app-2/2", "app-2", "ok", 0),
    ] {
        let result = run_inspect(&format!("{}{path}", server.url));
        assert_eq!([&result["id"], &result["outcome"]], [id, outcome], "{path}");
        assert_eq!(result["notes"].to_string().matches("made 2 attempts").count(), attempt_note_count);
    }
    assert!(server.list_paths().contains(&"/gateway/api/v1/applications/app-1/logs".to_owned()));
}

#[test]
fn every_command_takes_url_of_an_application() {
    let server = MockServer::start(route_applications);
    let url = format!("{}/history/app-1/jobs/?token=MADEUP", server.url);
    for (arguments, expected) in [
        ("run URL --json --schedules 1", "\"engine\":\"model\""),
        ("tune URL --json", "\"advice\""),
        ("check URL", "app-1: ok"),
        ("explain URL", "Unified pool"),
        ("import URL --out job.toml", "job.toml"),
        ("compare URL URL --check", "B passes"),
        ("report URL --out page", "index.html"),
        ("sweep URL --axis data_scale=1,2 --out page", "index.html"),
    ] {
        assert_contains(&run_command(0, &arguments.replace("URL", &url)), &[expected]);
    }
    assert_contains(&run_command(2, &format!("run {}", server.url)), &["names no application"]);
}

#[test]
fn errors_name_cause_and_fix() {
    type CreateReply = fn() -> Reply;
    let cases: [(CreateReply, i32, [&str; 2]); 9] = [
        (|| Reply::Status(401), 2, ["401", "SPILLBENCH_HISTORY_TOKEN is valid"]),
        (|| Reply::Status(403), 2, ["403", "may view"]),
        (|| Reply::Status(404), 2, ["404", "check the application id"]),
        (|| Reply::Status(500), 1, ["500", "try again"]),
        (|| Reply::Body(format!("<html>Sign in {TOKEN}").into()), 2, ["not the JSON", "login page"]),
        (|| create_json_reply(&json!([TOKEN])), 2, ["not the JSON", "History Server's"]),
        (|| Reply::Raw("MADEUP\r\n\r\n"), 1, ["no valid HTTP response", "scheme, host and port"]),
        (|| Reply::Redirect(LIST_PATH.to_owned()), 1, ["redirects in a loop", "browser"]),
        (|| Reply::Redirect("ftp://127.0.0.1/MADEUP".to_owned()), 1, ["invalid URL", "browser"]),
    ];
    for (create_reply, exit_code, expected) in cases {
        let server = MockServer::start(move |_, _| create_reply());
        assert_contains(&run_command(exit_code, &format!("inspect {}", server.url)), &expected);
    }

    let server = MockServer::start(|_, _| Reply::Raw("HTTP/1.1 400 Bad Request\r\n\r\n"));
    assert_contains(
        &run_command(1, &format!("inspect {}", server.url.replace("http", "https"))),
        &["scheme"],
    );
    assert!(server.list_authorizations().iter().all(Option::is_none));
}

#[test]
fn rejects_invalid_url_or_variable_without_a_request() {
    let server = MockServer::start(route_applications);
    for (url, variables, expected) in [
        (server.url.replace("//", "//bob:MADEUP@"), &[][..], "contains a user or a password"),
        (server.url.replace("http", "hdfs"), &[], "copy the logs to a local directory"),
        (server.url.clone() + "x", &[], "not valid"),
        (server.url.clone(), &[("SPILLBENCH_HISTORY_TOKEN", "MADEUP\nsecond line")], "as one line"),
        (server.url.clone(), &[("SPILLBENCH_HISTORY_TIMEOUT", "-1")], "SPILLBENCH_HISTORY_TIMEOUT must be"),
    ] {
        assert_contains(&run_with_variables(2, &format!("inspect {url}"), variables), &[expected]);
    }
    assert_eq!(server.list_paths(), [""; 0]);
}

#[test]
fn authorization_follows_the_variable() {
    let server = MockServer::start(|_, _| Reply::Status(401));
    let arguments = format!("inspect {}", server.url);
    assert_contains(
        &run_with_variables(2, &arguments, &[("SPILLBENCH_HISTORY_TOKEN", "")]),
        &["set SPILLBENCH_HISTORY_TOKEN"],
    );
    run_with_variables(2, &arguments, &[("SPILLBENCH_HISTORY_TOKEN", "Basic MADEUP\n")]);
    assert_eq!(server.list_authorizations(), [None, Some("Basic MADEUP".to_owned())]);
}

#[test]
fn redirect_carries_token_only_within_its_origin() {
    let server = MockServer::start(|path, _| match path {
        LIST_PATH => Reply::Redirect("/moved/first".to_owned()),
        "/moved/first" => Reply::Redirect("second?page=1".to_owned()),
        _ => create_json_reply(&json!([])),
    });
    run_inspect(&server.url);
    assert_eq!(server.list_paths(), [LIST_PATH, "/moved/first", "/moved/second?page=1"]);
    assert_eq!(server.list_authorizations(), vec![create_bearer(); 3]);

    // The other origin differs only in its port, and redirects back.
    let return_url = Arc::new(Mutex::new(String::new()));
    let shared_url = Arc::clone(&return_url);
    let other_server = MockServer::start(move |_, _| Reply::Redirect(shared_url.lock().unwrap().clone()));
    let other_url = other_server.url.clone();
    let server = MockServer::start(move |path, _| {
        if path == LIST_PATH { Reply::Redirect(other_url.clone()) } else { Reply::Status(401) }
    });
    *return_url.lock().unwrap() = format!("{}/back", server.url.trim_prefix("http:"));
    assert_contains(
        &run_command(2, &format!("inspect {}", server.url)),
        &["only to the origin of the first URL"],
    );
    assert_eq!(other_server.list_authorizations(), [None]);
    assert_eq!(server.list_authorizations(), [create_bearer(), None]);
}

#[test]
fn second_server_does_not_receive_token() {
    let servers = [(); 2].map(|()| MockServer::start(route_applications));
    run_command(0, &format!("compare {}/history/app-1 {}/history/app-1", servers[0].url, servers[1].url));
    assert_eq!(servers[0].list_authorizations(), [create_bearer(), create_bearer()]);
    assert_eq!(servers[1].list_authorizations(), [None, None]);
}

#[test]
fn silent_server_times_out_before_and_during_body() {
    for prefix in ["", "HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n["] {
        let server = MockServer::start(move |_, _| Reply::Stall(prefix));
        let message = run_with_variables(
            1,
            &format!("inspect {}", server.url),
            &[("SPILLBENCH_HISTORY_TIMEOUT", "0.3")],
        );
        assert_contains(&message, &["sent nothing for 0.3 s", "SPILLBENCH_HISTORY_TIMEOUT"]);
    }
}

#[test]
fn retries_transient_errors_twice() {
    let server = MockServer::start(|path, request_count| match request_count {
        0 => Reply::Status(503),
        1 => Reply::Raw("HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nPK\x03\x04"),
        _ => route_applications(path, request_count),
    });
    assert_eq!(run_inspect(&format!("{}/history/app-2/2", server.url))["partial"], false);
    assert_eq!(server.list_paths().len(), 3);

    let server = MockServer::start(|_, _| Reply::Status(503));
    assert_contains(&run_command(1, &format!("inspect {}", server.url)), &["503"]);
    assert_eq!(server.list_paths().len(), 3);
}
