// The part of Core ML that the package uses, with Apple's signatures, over coreml-run.
// As there, no class is Sendable, rows are padded, and a new array is not cleared.

@_exported import Foundation
import Python

public func autoreleasepool<Result>(invoking body: () throws -> Result) rethrows -> Result {
    try body()
}

public enum MLComputeUnits: Int, Sendable {
    case cpuOnly, cpuAndGPU, all, cpuAndNeuralEngine
}

public enum MLMultiArrayDataType: Int, Sendable, Codable {
    case double = 0x10040
    case float32 = 0x10020
    case float16 = 0x10010
    case int32 = 0x20020
}

open class MLModelConfiguration {
    open var computeUnits = MLComputeUnits.all
    public init() {}
}

/// An array as it goes to Python and back.
struct Tensor: Codable {
    let dataType: MLMultiArrayDataType
    let shape: [Int]
    let strides: [Int]
    var bytes: Data
}

open class MLMultiArray {
    var tensor: Tensor
    open var dataType: MLMultiArrayDataType { tensor.dataType }
    open var shape: [NSNumber] { tensor.shape.map { NSNumber(value: $0) } }
    open var strides: [NSNumber] { tensor.strides.map { NSNumber(value: $0) } }

    init(_ tensor: Tensor) { self.tensor = tensor }

    public init(shape: [NSNumber], dataType: MLMultiArrayDataType) throws {
        let sizes = shape.map(\.intValue)
        var strides = [sizes[sizes.count - 1] + 3, 1]
        for size in sizes.dropLast().reversed() { strides.insert(strides[0] * size, at: 0) }
        let bytes = Data(
            repeating: 0x7F, count: strides.removeFirst() * (dataType.rawValue & 0xFF) / 8)
        tensor = Tensor(dataType: dataType, shape: sizes, strides: strides, bytes: bytes)
    }

    public func withUnsafeBytes<R>(_ body: (UnsafeRawBufferPointer) throws -> R) rethrows -> R {
        try [UInt8](tensor.bytes).withUnsafeBytes(body)
    }

    public func withUnsafeMutableBytes<R>(
        _ body: (UnsafeMutableRawBufferPointer, [Int]) throws -> R
    ) rethrows -> R {
        var bytes = [UInt8](tensor.bytes)
        defer { tensor.bytes = Data(bytes) }
        return try bytes.withUnsafeMutableBytes { try body($0, tensor.strides) }
    }
}

open class MLFeatureValue {
    public let multiArrayValue: MLMultiArray?
    public init(multiArray: MLMultiArray) { multiArrayValue = multiArray }
}

public protocol MLFeatureProvider: AnyObject {
    var featureNames: Set<String> { get }
    func featureValue(for featureName: String) -> MLFeatureValue?
}

open class MLDictionaryFeatureProvider: MLFeatureProvider {
    private let arrays: [String: MLMultiArray]
    open var featureNames: Set<String> { Set(arrays.keys) }

    public init(dictionary: [String: Any]) throws {
        arrays = dictionary.mapValues { $0 as! MLMultiArray }
    }

    open func featureValue(for featureName: String) -> MLFeatureValue? {
        arrays[featureName].map { MLFeatureValue(multiArray: $0) }
    }
}

@available(iOS 18, macOS 15, *)
open class MLState {
    let handle: Int

    init(handle: Int) { self.handle = handle }

    public func withMultiArray<R>(for stateName: String, _ body: (MLMultiArray) throws -> R)
        rethrows -> R
    {
        let array = MLMultiArray(try! python("read_state", handle, stateName))
        defer { let _: Bool? = try! python("write_state", handle, stateName, array.tensor) }
        return try body(array)
    }
}

open class MLModel {
    private let handle: Int

    public init(contentsOf url: URL, configuration: MLModelConfiguration) throws {
        handle = try python("load_model", url.path)
    }

    open func prediction(from input: any MLFeatureProvider) throws -> any MLFeatureProvider {
        try predict(input, state: nil)
    }

    @available(iOS 18, macOS 15, *)
    public func prediction(from input: any MLFeatureProvider, using state: MLState) throws
        -> any MLFeatureProvider
    {
        try predict(input, state: state.handle)
    }

    @available(iOS 18, macOS 15, *)
    public func makeState() -> MLState { MLState(handle: try! python("make_state", handle)) }

    private func predict(_ input: any MLFeatureProvider, state: Int?) throws
        -> any MLFeatureProvider
    {
        let tensors = input.featureNames.map {
            ($0, input.featureValue(for: $0)!.multiArrayValue!.tensor)
        }
        let outputs: [String: Tensor] = try python(
            "predict", handle, Dictionary(uniqueKeysWithValues: tensors), state)
        return try MLDictionaryFeatureProvider(dictionary: outputs.mapValues { MLMultiArray($0) })
    }
}
