//! A2A's errors.

use std::fmt::Display;

use http::StatusCode;

use crate::error::{Code, Error};

pub type A2aResult<T> = Result<T, A2aError>;

pub enum A2aError {
    Protocol(Kind, String),
    /// It is rendered like the sidecar's error for an A2A call that is passed through.
    Sidecar(Error),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Parse,
    InvalidRequest,
    MethodNotFound,
    InvalidParams,
    TaskNotFound,
    TaskNotCancelable,
    UnsupportedOperation,
    ContentTypeNotSupported,
    VersionNotSupported,
}

/// An error's names in each binding.
pub struct Spelling {
    pub rpc_code: i32,
    pub reason: &'static str,
    pub status: StatusCode,
    pub grpc_status: &'static str,
}

impl Kind {
    pub fn because(self, cause: impl Display) -> A2aError {
        A2aError::Protocol(self, cause.to_string())
    }

    /// 409 and 415 are those of A2A 1.0.0 and its TCK, where 1.0.1 has 400. Clients go by the reason.
    pub fn spelling(self) -> Spelling {
        let (rpc_code, reason, status, grpc_status) = match self {
            Self::Parse => (-32700, "JSON_PARSE", StatusCode::BAD_REQUEST, "INVALID_ARGUMENT"),
            Self::InvalidRequest => (-32600, "INVALID_REQUEST", StatusCode::BAD_REQUEST, "INVALID_ARGUMENT"),
            Self::MethodNotFound => (-32601, "METHOD_NOT_FOUND", StatusCode::NOT_FOUND, "NOT_FOUND"),
            Self::InvalidParams => (-32602, "INVALID_PARAMS", StatusCode::BAD_REQUEST, "INVALID_ARGUMENT"),
            Self::TaskNotFound => (-32001, "TASK_NOT_FOUND", StatusCode::NOT_FOUND, "NOT_FOUND"),
            Self::TaskNotCancelable => {
                (-32002, "TASK_NOT_CANCELABLE", StatusCode::CONFLICT, "FAILED_PRECONDITION")
            }
            Self::UnsupportedOperation => {
                (-32004, "UNSUPPORTED_OPERATION", StatusCode::BAD_REQUEST, "FAILED_PRECONDITION")
            }
            Self::ContentTypeNotSupported => {
                (-32005, "CONTENT_TYPE_NOT_SUPPORTED", StatusCode::UNSUPPORTED_MEDIA_TYPE, "INVALID_ARGUMENT")
            }
            Self::VersionNotSupported => {
                (-32009, "VERSION_NOT_SUPPORTED", StatusCode::BAD_REQUEST, "FAILED_PRECONDITION")
            }
        };
        Spelling { rpc_code, reason, status, grpc_status }
    }
}

impl From<Error> for A2aError {
    fn from(error: Error) -> Self {
        match error.code {
            Code::InvalidRequest
            | Code::InvalidEnvelope
            | Code::InvalidPayload
            | Code::IdConflict
            | Code::TooLarge => Kind::InvalidParams.because(error),
            _ => Self::Sidecar(error),
        }
    }
}
