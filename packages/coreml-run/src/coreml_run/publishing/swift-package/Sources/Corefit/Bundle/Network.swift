import CoreML
import Foundation

/// A bundle's compiled model. No other file makes a prediction.
final class Network {
    private let model: MLModel

    init(_ folder: BundleFolder, computeUnits: MLComputeUnits?) throws {
        let configuration = MLModelConfiguration()
        configuration.computeUnits = computeUnits ?? Self.computeUnits(for: folder.metadata)
        model = try MLModel(contentsOf: folder.compiledModel(), configuration: configuration)
    }

    static func computeUnits(for metadata: JSONValue) -> MLComputeUnits {
        // Stateful language models are reported not to load once the Neural Engine is allowed.
        if metadata["state_names"].array?.isEmpty == false { return .cpuAndGPU }
        // Only the Neural Engine gains by 8-bit activations.
        let quantized = (metadata["activations"].string ?? "fp16") != "fp16"
        if quantized || metadata["target"] == "neural-engine" { return .cpuAndNeuralEngine }
        return metadata["interface"] == "encoder" ? .all : .cpuAndGPU
    }

    /// The `rows` of each named output, for inputs of one row each.
    func predict(_ inputs: [String: [Int]], outputs: [String], rows: Range<Int>) throws -> [[Float]]
    {
        // Without a pool, each prediction's buffers would stay until a whole reply is done.
        try autoreleasepool {
            let arrays = try inputs.mapValues { try MLMultiArray.row($0) }
            let results = try model.prediction(
                from: MLDictionaryFeatureProvider(dictionary: arrays))
            return try outputs.flatMap { name in
                let array = try results.array(name)
                return try rows.map { try array.floats(row: $0) }
            }
        }
    }

    /// A model whose states hold the text so far.
    @available(iOS 18, macOS 15, *)
    final class Stateful: LanguageModel {
        let keepsState = true
        var hasRunningStates: Bool { !runningStates.isEmpty }

        private let model: MLModel
        private let runningStates: [String]
        private let buildsOwnMask: Bool
        private var state: MLState
        private var marked: [String: [UInt8]] = [:]

        init(_ network: Network, facts: ChatFacts) {
            model = network.model
            state = network.model.makeState()
            runningStates = facts.stateNames.filter { !$0.hasSuffix("Cache") }
            buildsOwnMask = facts.interface == "swift-transformers"
        }

        func scores(after tokens: ArraySlice<Int>) throws -> [Float] {
            try autoreleasepool {
                let mask = try MLMultiArray.causalMask(
                    rows: buildsOwnMask ? 1 : tokens.count,
                    columns: buildsOwnMask ? tokens.endIndex + 1 : tokens.endIndex)
                let arrays = ["inputIds": try MLMultiArray.row(Array(tokens)), "causalMask": mask]
                let inputs = try MLDictionaryFeatureProvider(dictionary: arrays)
                let logits = try model.prediction(from: inputs, using: state).array("logits")
                return try logits.floats(row: logits.rowCount - 1)
            }
        }

        func reset() { state = model.makeState() }

        func mark() {
            for name in runningStates {
                marked[name] = state.withMultiArray(for: name) { array in
                    array.withUnsafeBytes { Array($0) }
                }
            }
        }

        func returnToMark() {
            for (name, bytes) in marked {
                state.withMultiArray(for: name) { array in
                    array.withUnsafeMutableBytes { buffer, _ in buffer.copyBytes(from: bytes) }
                }
            }
        }
    }
}

extension MLFeatureProvider {
    fileprivate func array(_ name: String) throws -> MLMultiArray {
        guard let array = featureValue(for: name)?.multiArrayValue else {
            throw CorefitError.invalid("the model has no output \(name), which metadata.json names")
        }
        return array
    }
}

// Halves are handled as their bits, since Swift has no type for them on Intel Macs.
// Core ML may pad an array's rows, so each access goes by the strides.
extension MLMultiArray {
    fileprivate static func row(_ values: [Int]) throws -> MLMultiArray {
        let array = try MLMultiArray(shape: [1, NSNumber(value: values.count)], dataType: .int32)
        array.withUnsafeMutableBytes { bytes, strides in
            let cells = bytes.bindMemory(to: Int32.self)
            for (column, value) in values.enumerated() { cells[column * strides[1]] = Int32(value) }
        }
        return array
    }

    /// The last row sees every column, and each row before it one fewer.
    fileprivate static func causalMask(rows: Int, columns: Int) throws -> MLMultiArray {
        let shape = [1, 1, rows, columns].map { NSNumber(value: $0) }
        let array = try MLMultiArray(shape: shape, dataType: .float16)
        let minusInfinity: UInt16 = 0xFC00
        array.withUnsafeMutableBytes { bytes, strides in
            let cells = bytes.bindMemory(to: UInt16.self)
            for row in 0..<rows {
                let lastSeen = columns - rows + row
                for column in 0..<columns {
                    cells[row * strides[2] + column * strides[3]] =
                        column > lastSeen ? minusInfinity : 0
                }
            }
        }
        return array
    }

    fileprivate var rowCount: Int { shape[shape.count - 2].intValue }

    fileprivate func floats(row: Int) throws -> [Float] {
        let steps = strides.suffix(2).map(\.intValue)
        let columns = 0..<shape[shape.count - 1].intValue
        let start = row * steps[0]
        let step = steps[1]
        switch dataType {
        case .float32:
            return withUnsafeBytes { bytes in
                let cells = bytes.bindMemory(to: Float.self)
                return columns.map { cells[start + $0 * step] }
            }
        case .float16:
            return withUnsafeBytes { bytes in
                let cells = bytes.bindMemory(to: UInt16.self)
                return columns.map { Float(half: cells[start + $0 * step]) }
            }
        default:
            throw CorefitError.invalid("the model's output is neither float16 nor float32")
        }
    }
}

extension Float {
    init(half bits: UInt16) {
        let magnitude = UInt32(bits & 0x7FFF) << 13
        let isFinite = bits & 0x7C00 != 0x7C00
        // The factor is the difference between the two types' exponent biases.
        let value =
            isFinite
            ? Float(bitPattern: magnitude) * 0x1p112 : Float(bitPattern: magnitude | 0x7F80_0000)
        self = bits & 0x8000 == 0 ? value : -value
    }
}
